"""Reader names and the edges that exist, for grouped heads and for parallel blocks."""

import pytest

import interact
from interact.models.adapters.registry import get_adapter
from interact.models.components import parse_components
from interact.models.readers import list_readers


def list_downstream_readers(model, writer_name, layer):
    adapter = get_adapter(model)
    (writer,) = parse_components(adapter, writer_name)
    readers = list_readers(adapter, layer)
    return [f"{reader.name}.{reader.input_name}" for reader in readers if reader.is_downstream_of(writer, adapter)]


def test_heads_that_share_keys_and_values_are_one_reader(any_model):
    queries = [f"L0.H{head}.query" for head in range(4)]
    shared_inputs = ["L0.H0-1.key", "L0.H2-3.key", "L0.H0-1.value", "L0.H2-3.value"]
    assert list_downstream_readers(any_model, "embedding", 0) == [*queries, *shared_inputs, "L0.MLP.mlp"]


@pytest.mark.parametrize(("name", "mlp_readers"), [("llama", ["L2.MLP.mlp"]), ("pythia", [])])
def test_mlp_reads_its_own_layer_only_in_sequential_blocks(get_checkpoint, name, mlp_readers):
    model = interact.load_model(get_checkpoint(name), device="cpu")
    assert list_downstream_readers(model, "L2.H1", 2) == [*mlp_readers, "logits.logits"]
    assert list_downstream_readers(model, "L2.MLP", 2) == ["logits.logits"]
    assert list_downstream_readers(model, "L2.H1", 1) == []
