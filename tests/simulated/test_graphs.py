"""Decoding as it is cut into CUDA graphs. A replay here runs the same operations again."""

import pytest
import simulated_device as sim
import torch
import zoo
from simulated_device import SIM
from simulated_runs import assert_generates_like

import microscale as mx
from microscale.models.engine import graphs, runner

pytestmark = pytest.mark.filterwarnings("ignore:.*stay unquantized")


@pytest.fixture
def replays(monkeypatch):
    """Lists the graphs as they replay. A transfer within one fails, as CUDA's capture would."""
    replayed = []

    class Pool:
        def __init__(self, device):
            pass

        def capture(self, run):
            results = run()

            def replay():
                with sim.transfers() as log:
                    for value, rows in run().items():
                        results[value].copy_(rows)
                if log:
                    sim.fail(f"a graph holds a transfer, from {log[0].caller}")
                replayed.append(replay)

            return replay, results

    monkeypatch.setattr(graphs, "GraphPool", Pool)
    monkeypatch.setattr(runner, "replays_graphs", lambda program: program.device == SIM)
    return replayed


@pytest.mark.parametrize(("experts_device", "count"), [(None, 1), ("cpu", 3)])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next"])
def test_host_experts_run_between_graphs(family, experts_device, count, replays, tmp_path):
    zoo.build(family).save_pretrained(tmp_path)
    model = mx.load(tmp_path, "mxfp4_moe", SIM, experts_device=experts_device)
    assert_generates_like(model, mx.load(tmp_path, "mxfp4_moe"), steps=3)
    assert len(replays) == 2 * count


def test_a_transfer_within_a_graph_fails(replays):
    replay, _ = graphs.GraphPool(SIM).capture(lambda: {"x": torch.ones(1).to(SIM)})
    with pytest.raises(sim.SimulationError, match="a graph holds a transfer"):
        replay()
    sim.faults.clear()
