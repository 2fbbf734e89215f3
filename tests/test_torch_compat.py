"""Each test fails when a private API of torch that we rely on changes."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from hpo_batch._torch import compat as _torch_compat


@pytest.mark.parametrize("legacy", [True, False])
def test_the_profiler_reports_each_allocation_and_free(legacy, monkeypatch):
    if not legacy:
        monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    with _torch_compat.cpu_allocations() as changes:
        first, second = torch.empty(1000), torch.empty(10)
        del first, second
    assert changes == [4000, 40, -4000, -40]


def test_backward_views_and_inference_mode_are_told_apart():
    weight, seen = torch.ones(2, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(_torch_compat.is_in_backward()))
    weight.sum().backward()
    assert (seen, _torch_compat.is_in_backward()) == ([True], False)
    assert _torch_compat.is_view(weight[0]) and not _torch_compat.is_view(weight)
    with _torch_compat.inference_as_no_grad(), torch.inference_mode():
        assert not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
    assert torch.is_grad_enabled()


def test_a_mode_can_do_without_the_compilers_guard():
    class Plain(_torch_compat.UncompiledMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs)

    assert not hasattr(Plain.__torch_dispatch__, "__wrapped__")


def test_compiled_code_is_noticed_and_taken_apart():
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def double(x):
        return x * 2

    compiled = torch.compile(double, backend=backend)
    with _torch_compat.compiler_switched_off(calls.append):
        compiled(torch.ones(2))
    assert (calls, graphs) == ([""], [])
    decorator, original = _torch_compat.compiled_parts(compiled)
    assert original is double
    decorator(original)(torch.ones(2))
    assert len(graphs) == 1
    assert _torch_compat.compiled_parts(double) is None


def test_an_optimizer_is_rebuilt_with_its_hooks_and_without_its_schedulers_wrapper():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1), []
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    state = _torch_compat.optimizer_state(optimizer)
    assert "step" in vars(optimizer)
    assert "step" not in state
    _torch_compat.restore_optimizer(twin := object.__new__(torch.optim.SGD), state)
    twin.step()
    assert calls == [1]


def test_a_modules_tables_hooks_and_sparse_parts():
    norm = nn.BatchNorm1d(2)
    assert [list(table) for table in _torch_compat.own_tensors(norm)] == [
        ["weight", "bias"],
        ["running_mean", "running_var", "num_batches_tracked"],
    ]
    assert _torch_compat.batch_norms(nn.Sequential(nn.LayerNorm(2), norm)) == [norm]
    norm.weight.register_hook(abs)
    norm.weight.register_post_accumulate_grad_hook(print)
    assert _torch_compat.tensor_hooks(norm.weight) == ([abs], [print])
    assert [part.shape for part in _torch_compat.sparse_parts(torch.eye(3).to_sparse())] == [(2, 3), (3,)]


def test_the_backends_and_options_of_torch_are_told_apart():
    calls = []
    with _torch_compat.compiler_switched_off(calls.append):
        for options in ({}, {}, {"mode": "reduce-overhead"}, {"dynamic": True}, {"backend": "aot_eager"}):
            torch.compile(lambda value: value, **options)(1)
    assert all(calls) and calls[0] == calls[1] and len(set(calls)) == 4


def test_a_compiled_module_is_unwrapped():
    module = nn.Linear(1, 1)
    assert _torch_compat.uncompiled(torch.compile(module)) is _torch_compat.uncompiled(module) is module


def test_a_copy_of_a_loader_has_its_own_attributes_and_workers():
    loader = torch.utils.data.DataLoader(range(4), 4, num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 1
    assert list(_torch_compat.loader_copy(loader, batch_sampler=[[3], [0]], collate_fn=list)) == [[3], [0]]


def test_the_older_allocator_variable_wins():
    settings = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64",
        "PYTORCH_ALLOC_CONF": "max_split_size_mb:32",
    }
    code = "from hpo_batch._torch.compat import allocator_settings; print(allocator_settings())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings, text=True)
    assert printed.strip() == "max_split_size_mb:64"


def test_a_running_autograd_node_has_the_number_that_it_was_made_under():
    seen, leaf = [], torch.ones(2, requires_grad=True)
    number = _torch_compat.next_node_number()
    middle = leaf.sin()
    middle.grad_fn.register_prehook(lambda _: seen.append(_torch_compat.running_node_number()))
    middle.sum().backward()
    assert seen == [number]
    assert _torch_compat.running_node_number() is None
