"""Turns a request's body into work for the engine, or refuses it and names the parameter."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2.meta

from ..models.engine.requests import Request
from ..models.engine.scheduler import draw_seeds
from ..models.generation import stop_tokens
from ..models.penalties import Penalties
from ..models.sampling import Sampling
from ..models.text.answers import Answer
from ..models.text.detokenizer import check_stops
from ..models.text.dialects import Dialect
from ..models.text.grammar import Grammars, JsonGuide
from ..models.text.prompts import encode_chat, encode_text, template_of
from .errors import ApiError
from .protocol import Body, ChatBody, CompletionBody, Message, NamedChoice

_COMPLETION_TOKENS = 16  # OpenAI's default.


@dataclass(eq=False)
class Job:
    """One choice of a response."""

    request: Request
    answer: Answer
    prompt_text: str | None = None
    forced: Collection[str] = ()  # If any, its text is the JSON of a call to one of these.
    ends_at_call: bool = False


class _Shape(NamedTuple):
    """How a prompt is to be answered, beyond what `Body` says."""

    max_tokens: int
    top_logprobs: int
    guide: JsonGuide | None
    scores_prompt: bool = False
    dialect: Dialect | None = None
    tools: list[Any] | None = None


@contextlib.contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RecursionError) as error:
        raise ApiError(f"{param}: {error}", param) from None


class Planner:
    """One thread at a time may call it, since encoding changes a tokenizer's settings."""

    def __init__(self, model: Any, tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._vocabulary = model.config.get_text_config().vocab_size
        self._stop_ids, self._dialect = frozenset(stop_tokens(model, None)), Dialect(tokenizer)
        code = " ".join(re.findall(r"\{[{%].*?[%}]\}", template_of(tokenizer), re.DOTALL))
        self._template_words = set(re.findall(r"\w+", code))
        self._switches = _variables_of(template_of(tokenizer))

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocabulary, self._stop_ids)

    def completion(self, body: CompletionBody, prompts: list[Any]) -> list[Job]:
        if body.best_of not in (None, body.n):
            raise ApiError("best_of is not supported; leave it out", "best_of")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError("max_tokens may be 0 only with echo", "max_tokens")
        jobs, seeds = [], iter(draw_seeds(len(prompts) * body.n, body.seed))
        for prompt in prompts:
            with _blaming("prompt"):
                ids = encode_text(self._tokenizer, prompt) if isinstance(prompt, str) else prompt
            most = self._answer_length(ids, "prompt", body.max_tokens, "max_tokens")
            most = min(most, _COMPLETION_TOKENS) if body.max_tokens is None else most
            scores = body.echo and (body.logprobs is not None or not most)
            shape = _Shape(most, body.logprobs or 0, self._guide(body, None, ids), scores)
            for _ in range(body.n):
                jobs.append(self._job(body, ids, next(seeds), shape))
                jobs[-1].prompt_text = prompt if isinstance(prompt, str) else None
        return jobs

    def chat(self, body: ChatBody) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        forced = self._forced_tools(body)
        shown = [] if body.tool_choice == "none" else body.tools
        tools = [tool.model_dump(exclude={"function": {"strict"}}) for tool in shown] or None
        variables = self._variables(body)
        with _blaming("messages"):
            messages = list(map(self._message, body.messages))
            ids = encode_chat(self._tokenizer, messages, tools=tools, **variables)
        name = "max_tokens" if body.max_tokens else "max_completion_tokens"
        most = self._answer_length(ids, "messages", getattr(body, name), name)
        guide = self._guide(body, self._dialect, ids)
        if forced:
            body = body.model_copy(update={"stop": []})  # These apply to text, not to calls.
            with _blaming("tools"):
                guide = self._grammars.for_call(forced, self._dialect, ids)
        shape = _Shape(most, body.top_logprobs, guide, False, self._dialect, tools)
        jobs = [self._job(body, ids, seed, shape) for seed in draw_seeds(body.n, body.seed)]
        for job in jobs:
            job.forced, job.ends_at_call = forced.keys(), not body.parallel_tool_calls
        return jobs

    def _job(self, body: Body, ids: list[int], seed: int, shape: _Shape) -> Job:
        bias = {int(token): value for token, value in body.logit_bias.items()}
        for name, tokens in (("logit_bias", bias), ("stop_token_ids", body.stop_token_ids)):
            self._check_ids(name, tokens)
        request = Request(
            ids,
            shape.max_tokens,
            Sampling(body.temperature, max(body.top_k, 0) or None, body.top_p, body.min_p),
            frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._stop_ids),
            seed,
            penalties=Penalties(
                body.repetition_penalty, body.presence_penalty, body.frequency_penalty, bias
            ),
            guide=shape.guide and shape.guide.copy(),
            top_logprobs=shape.top_logprobs,
            scores_from=int(shape.scores_prompt),
        )
        if shape.guide and body.ignore_eos:
            raise ApiError("ignore_eos cannot be used with a schema, which ends", "ignore_eos")
        reading = (check_stops(body.stop), shape.dialect, shape.tools, shape.guide is not None)
        return Job(request, Answer(self._tokenizer, ids, *reading))

    def _check_ids(self, name: str, ids: Any) -> None:
        if (largest := max(ids, default=0)) >= self._vocabulary:
            raise ApiError(f"{name} has token {largest}, outside 0 to {self._vocabulary - 1}", name)

    def _answer_length(self, ids: list[int], source: str, asked: int | None, name: str) -> int:
        if not ids:
            raise ApiError(f"{source} is empty, but needs at least one token", source)
        room = self._max_tokens - len(ids)
        if room < (1 if asked is None else asked):
            more = f" and {name} is {asked}" if room > 0 else ""
            raise ApiError(
                f"{source} has {len(ids)} tokens{more}, but this server's limit for a prompt and "
                f"its answer is {self._max_tokens}",
                name if more else source,
                code="context_length_exceeded",
            )
        self._check_ids(source, ids)
        return room if asked is None else asked

    def _guide(self, body: Body, dialect: Dialect | None, ids: list[int]) -> JsonGuide | None:
        kind, given = body.response_format.type, body.response_format.json_schema
        with _blaming("response_format"):
            if (kind == "json_schema") != (given is not None):
                raise ValueError("the type json_schema and the field json_schema go together")
            if kind == "text":
                return None
            schema = given.schema_ if given else {"type": "object"}
            return self._grammars.for_value(schema, dialect, ids)

    def _forced_tools(self, body: ChatBody) -> dict[str, Any]:
        """Checks the tools, and returns the schemas of those of which one must be called."""
        choice, schemas = (
            body.tool_choice,
            {t.function.name: t.function.parameters for t in body.tools},
        )
        if choice == "none" or (choice == "auto" and not schemas):
            return {}
        if len(schemas) < len(body.tools):
            raise ApiError("tools has two functions of one name", "tools")
        if isinstance(choice, NamedChoice):
            schemas = {name: own for name, own in schemas.items() if name == choice.function.name}
        if not schemas:
            raise ApiError("tool_choice asks for a function that is not in tools", "tool_choice")
        if "tools" not in self._template_words:
            raise ApiError("this model's chat template does not take tools", "tools")
        if body.response_format.type != "text":
            raise ApiError("response_format needs tool_choice to be 'none'", "response_format")
        if choice != "auto":
            return schemas
        remedy = "set tool_choice to 'required' or to a function"
        if not self._dialect.has_tool_calls:
            raise ApiError(f"this model's own tool calls cannot be read; {remedy}", "tool_choice")
        if any(tool.function.strict for tool in body.tools):
            raise ApiError(f"strict is enforced only on a call that is forced; {remedy}", "tools")
        return {}

    def _variables(self, body: ChatBody) -> dict[str, Any]:
        """A client may set the template's own switches, but no argument of transformers'."""
        taken = {*inspect.signature(self._tokenizer.apply_chat_template).parameters, "messages"}
        for name in body.chat_template_kwargs:
            if name not in self._switches or name in taken or name.endswith("_token"):
                message = f"chat_template_kwargs has {name!r}, which is no switch of this template"
                raise ApiError(message, "chat_template_kwargs")
        variables: dict[str, Any] = dict(body.chat_template_kwargs)
        if body.reasoning_effort == "none" and "enable_thinking" in self._template_words:
            variables["enable_thinking"] = False
        elif body.reasoning_effort and "reasoning_effort" in self._template_words:
            variables["reasoning_effort"] = body.reasoning_effort
        elif body.reasoning_effort and (body.reasoning_effort != "none" or self._dialect.reasoning):
            raise ApiError("this model's chat template has no reasoning_effort", "reasoning_effort")
        return variables

    def _message(self, message: Message) -> dict[str, Any]:
        fields = message.model_dump(
            include={"role", "content", "name", "tool_call_id"}, exclude_none=True
        )
        if message.role != "assistant" and "content" not in message.model_fields_set:
            raise ValueError(f"a message of the role {message.role} has no content")
        if message.role == "developer" and "developer" not in self._template_words:
            fields["role"] = "system"
        if reasoning := message.reasoning_content or message.reasoning:
            fields |= {"reasoning_content": reasoning, "thinking": reasoning}
        calls = []
        for call in message.tool_calls:  # Templates take the arguments as an object.
            function = {
                "name": call.function.name,
                "arguments": _arguments(call.function.arguments),
            }
            calls.append({"id": call.id, "type": "function", "function": function})
        if calls and "tool_calls" in self._template_words:
            fields["tool_calls"] = calls
        elif calls:  # Such a template, as Granite's, would leave the calls out of the history.
            spelled = json.dumps([call["function"] for call in calls], ensure_ascii=False)
            parts = message.content
            said = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
            fields["content"] = said + "<tool_call>" * self._dialect.has_tool_calls + spelled
        return fields


def _variables_of(template: str) -> set[str]:
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)  # transformers' own tag
    try:
        parsed = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
        return jinja2.meta.find_undeclared_variables(parsed)
    except jinja2.TemplateError:
        return set()


def _arguments(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except ValueError:
        raise ValueError("the arguments of a tool call are not JSON") from None
