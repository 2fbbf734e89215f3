import torch
from torch.autograd import grad

from hpo_batch._torch.hooks import graphs_compiled, watching_gradients
from hpo_batch.patching import patched


def test_gradients_are_seen_outside_function_transforms():
    seen, point = [], torch.tensor(3.0, requires_grad=True)
    with watching_gradients(seen.append):
        assert torch.func.grad(torch.square)(point) == 6 and seen == []
        (slope,) = grad(point.square(), point)
    assert seen[0][0] is slope


def test_a_graph_counts_when_it_is_compiled_and_not_when_it_is_loaded(monkeypatch, tmp_path):
    from torch._inductor import cpu_vec_isa

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    counts = [graphs_compiled()]
    with patched(cpu_vec_isa, "valid_vec_isa_list", list):  # it compiles C++ to find them
        for _ in range(2):
            torch.compiler.reset()
            torch.compile(lambda matrix: matrix @ matrix)(torch.ones(4, 4))
            counts.append(graphs_compiled())
    assert counts[0] < counts[1] == counts[2]
