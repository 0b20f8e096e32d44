"""The model runner's bookkeeping. `slots[i]` is where the state of the batch's i-th request is."""

import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "cpu_topk_topp_exact",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "get_scheduler_metadata",
    "gumbel_sample_cpu",
    "init_cpu_memory_env",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _by_token(slots, starts):
    """For each token of the batch: its request's slot, and its index among that request's."""
    counts = starts[: len(slots) + 1].diff().long()
    firsts = starts[: len(slots)].repeat_interleave(counts)
    return slots.long().repeat_interleave(counts), torch.arange(len(firsts)) - firsts


def init_cpu_memory_env(nodes):
    pass


def get_scheduler_metadata(*arguments, **options):
    pass


def gather_block_table_cpu(table, out, slots, lengths, padded):
    out[:padded] = 0
    out[: len(slots)] = table[slots]


def compute_slot_mapping_cpu(table, out, slots, starts, positions, block, is_enabled, padding):
    out.fill_(padding)
    if is_enabled:
        own, _ = _by_token(slots, starts)
        places = positions[: len(own)]
        found = table[own, places // block].long() * block + places % block
        out[: len(own)] = found.masked_fill(own < 0, padding)


def prepare_prefill_inputs_cpu(ids, upcoming, slots, starts, tokens, prompt_lengths, computed):
    own, steps = _by_token(slots, starts)
    in_prompt = (computed[own] < prompt_lengths[own]).nonzero()[:, 0]
    ids[in_prompt] = tokens[own[in_prompt], (computed[own] + steps)[in_prompt]]
    for slot, count in zip(slots.tolist(), starts.diff().tolist(), strict=False):
        for ahead, row in enumerate(upcoming):
            place = computed[slot] + count + ahead
            row[slot] = tokens[slot, place] if place < prompt_lengths[slot] else 0


def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    own, steps = _by_token(slots, starts)
    following = tokens[own, computed[own] + steps + 1].long()
    return torch.nn.functional.pad(following, (0, count - len(own)))


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    own, steps = _by_token(slots, starts)
    positions[: len(own)] = computed[own] + steps
    lengths.zero_()
    lengths[: len(slots)] = computed[slots] + starts[: len(slots) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(ids, slots, last, starts, lengths, prompt_lengths, *rest):
    assert rest[2] == len(slots), "there is no speculative decoding here"
    ends = starts[1 : len(slots) + 1].long() - 1
    is_decoding = lengths[: len(slots)] > prompt_lengths[slots]
    ids[ends[is_decoding]] = last.flatten()[slots[is_decoding]].to(ids.dtype)
    return ends


def post_update_cpu(slots, computed, last, counts, sampled, kept, rejected, starts, tokens, totals):
    for index, slot in enumerate(slots.tolist()):
        if slot >= 0:
            new = sampled[index, : kept[index]]
            tokens[slot, totals[slot] : totals[slot] + len(new)] = new
            totals[slot] += len(new)
            if len(new):
                last[slot] = new[-1]
            if counts is not None:
                counts[slot].index_add_(0, new, torch.ones_like(new, dtype=counts.dtype))
            scheduled = 0 if starts is None else starts[index + 1] - starts[index]
            computed[slot] += scheduled - rejected[index]


def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, applies_temperature, *_):
    chosen = []
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if temperature := temperatures[slot].item():
            generator = torch.Generator().manual_seed(hash((seeds[slot].item(), position)))
            noise = torch.empty_like(row).exponential_(generator=generator).log()
            row = (row / temperature if applies_temperature else row) - noise
        chosen.append(row.argmax())
    return torch.stack(chosen)


def cpu_topk_topp_exact(logits, top_k, top_p, *_):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, top_k, top_p))
