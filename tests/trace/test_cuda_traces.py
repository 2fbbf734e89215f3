"""Traces against what torch's own allocator is asked for, request by request, on the null GPU."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import hpo_batch as hb
from hpo_batch.device.cuda import Cuda
from hpo_batch.memory.gpus import find_gpu
from hpo_batch.predict.emulation.gpu import EmulatedGpu
from hpo_batch.units import MIB
from tests import null_gpu
from tests.trace.traces import trace_of
from tests.workloads.cuda import ADAM, CASES, Case, train, workload

pytestmark = pytest.mark.null_gpu(gpu="A100", shared=True)


def large(changes):
    """The requests of the allocator's large pool. The order of releases in a row changes nothing."""
    runs = itertools.groupby(
        (change for change in changes if abs(change) > MIB), key=lambda change: change < 0
    )
    runs = [sorted(run) if is_release else list(run) for is_release, run in runs]
    return [change for run in (runs[:-1] if runs[-1][0] < 0 else runs) for change in run]


def real_changes(case, size):
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    train(case, size)
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    signs = {"alloc": 1, "free_completed": -1}
    return large(signs[entry["action"]] * entry["size"] for entry in entries if entry["action"] in signs)


def traced(case, size, target=None):
    found = trace_of(workload(case), size, target or Cuda(0))
    assert found.exact, found.error
    return found


def traced_changes(case, size, target=None, has_workspaces=False):
    found = traced(case, size, target)
    events = found.events if has_workspaces else found.needed_events
    requests = [event for event in events if event >= 0]
    return large(event if event >= 0 else -requests[~event] for event in events)


def peak(changes):
    return max(itertools.accumulate(changes))


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs * self.weight


def around(function, *shape, model=Scale, dtype=torch.float32):
    """A workload that applies one function to the output of a layer."""

    def data(size):
        return (torch.zeros(size, *shape, dtype=dtype),)

    def loss(model, batch):
        return function(model(batch[0])).float().sin().mean()

    return Case("", model, data, loss, partial(torch.optim.SGD, lr=1), None)


def attention(dtype, width=64, key_heads=4, is_masked=False, has_bias=False, **options):
    def attend(inputs):
        query = inputs.to(dtype).transpose(1, 2)
        key = query[:, :key_heads].cos()
        mask = inputs.new_ones(len(query), 1, 197, 197, dtype=torch.bool) if is_masked else None
        if has_bias:  # laid out as T5's is
            mask = query.new_ones(1, 197, 197, 4).permute(0, 3, 1, 2)
        return F.scaled_dot_product_attention(
            query, key, key.sin(), mask, enable_gqa=key_heads < 4, **options
        )

    return around(attend, 197, 4, width)


ATTENTIONS = {
    "grouped": attention(torch.float32, key_heads=2, is_causal=True),
    "grouped and masked": attention(torch.float16, key_heads=2, is_masked=True),
    "grouped in bfloat16": attention(torch.bfloat16, key_heads=2),
    "narrow": attention(torch.float16, width=20),
    "wide, with dropout": attention(torch.float16, width=128, dropout_p=0.1),
    "double": attention(torch.float64),
    "permuted bias": attention(torch.float32, has_bias=True),
}
KERNELS = {
    "bias": around(torch.sin, 512, 64, model=partial(nn.Linear, 64, 256)),
    "transposed linear": around(lambda x: F.linear(x.transpose(0, 1), x[0], x[0, :, 0]), 256, 256),
    "strided product": around(lambda x: x[..., ::2] @ x[:, ::2], 256, 256),
    "used twice": around(lambda x: x.sin() * x.cos(), 256, 256),
    "softmax": around(lambda x: x.transpose(1, 2).softmax(-1), 256, 256),
    "layer norm": around(lambda x: F.layer_norm(x.transpose(1, 2), [256]), 256, 256),
    "variance": around(lambda x: x.var(0), 256, 256),
    "gather": around(lambda x: x.gather(1, x.long()), 256, 256),
    "mse": around(lambda x: F.mse_loss(x, x.detach()), 256, 256),
    "convolution": around(
        lambda x: x.permute(0, 2, 3, 1).contiguous(), 8, 64, 64, model=partial(nn.Conv2d, 8, 32, 3)
    ),
    "roll": around(lambda x: x.roll((1, 1), (1, 2)), 256, 256),
    "unfold": around(lambda x: F.unfold(x, 2), 16, 64, 64),
}
# The library that sorts adds up to 3% of its own to its scratch.
SORTING = {
    "embedding": around(torch.sin, 4096, model=partial(nn.Embedding, 8000, 16), dtype=torch.int64),
    "bag": around(torch.sin, 4096, model=partial(nn.EmbeddingBag, 8000, 64), dtype=torch.int64),
    "sort": around(lambda x: x.sort()[0], 8, 8192),
    "topk": around(lambda x: x.topk(30_000)[0], 32_768),
    "index": around(lambda x: x.flatten()[x.long()], 16_384),
}


@pytest.mark.parametrize("name", ["mlp_fp32", "convnet_fp16", "unet_fp32", "encoder_bf16"])
def test_a_model_allocates_as_its_trace_says(name):
    assert traced_changes(CASES[name], 48) == real_changes(CASES[name], 48)


@pytest.mark.null_gpu(gpu="H100")
def test_cudnn_takes_its_workspaces_where_the_trace_says_and_they_change_no_signature(monkeypatch):
    case = CASES["unet_fp32"]
    assert traced_changes(case, 48, has_workspaces=True) == real_changes(case, 48) != traced_changes(case, 48)
    digest = traced(case, 48).digest
    monkeypatch.setattr("hpo_batch.device.cuda_kernels.layers._cudnn_workspace", lambda *_: None)
    assert traced(case, 48).digest == digest


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_allocates_as_its_trace_says(name):
    assert traced_changes(KERNELS[name], 48) == real_changes(KERNELS[name], 48)


def in_eval_mode(build, call):
    """A frozen teacher, which takes the path that validation takes."""

    class Distilled(Scale):
        def __init__(self):
            super().__init__()
            self.teacher = build().requires_grad_(False)

        def forward(self, inputs):
            with torch.no_grad():
                target = call(self.teacher.eval(), inputs)
            return super().forward(target)

    return around(lambda x: x, 200, 128, model=Distilled)


def padding(inputs):
    return inputs.new_zeros(inputs.shape[:2], dtype=torch.bool)


LAYER = partial(nn.TransformerEncoderLayer, 128, 4, 384, batch_first=True)
HEADS = partial(nn.MultiheadAttention, 128, 4, batch_first=True)
FAST_PATHS = {
    "plain": in_eval_mode(LAYER, lambda layer, x: layer(x)),
    "padded": in_eval_mode(LAYER, lambda layer, x: layer(x, src_key_padding_mask=padding(x))),
    "norm first": in_eval_mode(partial(LAYER, norm_first=True), lambda layer, x: layer(x)),
    "causal": in_eval_mode(partial(LAYER, norm_first=True), lambda layer, x: layer(x, x.new_zeros(200, 200))),
    "under autocast": replace(
        in_eval_mode(LAYER, lambda layer, x: layer(x, src_key_padding_mask=padding(x))),
        autocast=torch.float16,
    ),
    "heads": in_eval_mode(HEADS, lambda heads, x: heads(x, x, x, need_weights=False)[0]),
    "heads with weights": in_eval_mode(HEADS, lambda heads, x: heads(x, x, x)[0]),
    "padded heads with weights": in_eval_mode(HEADS, lambda heads, x: heads(x, x, x, padding(x))[0]),
}


@pytest.mark.parametrize("name", FAST_PATHS)
def test_attentions_fast_path_allocates_as_its_trace_and_its_estimate_say(name):
    real = real_changes(FAST_PATHS[name], 48)
    assert traced_changes(FAST_PATHS[name], 48) == real
    assert peak(traced_changes(FAST_PATHS[name], 48, EmulatedGpu(find_gpu("A100")))) == peak(real)


@pytest.mark.parametrize("name", SORTING)
def test_a_kernel_that_sorts_has_the_peak_that_its_trace_says(name):
    real_bytes = peak(real_changes(SORTING[name], 48))
    assert peak(traced_changes(SORTING[name], 48)) == pytest.approx(real_bytes, rel=0.02)


@pytest.mark.parametrize("name", ["bias", "embedding", "sort", "topk"])
def test_the_order_of_events_is_the_same_at_every_size(name):
    small, big = (traced((KERNELS | SORTING)[name], size).events for size in (2, 3000))
    assert [min(event, 0) for event in small] == [min(event, 0) for event in big]


@pytest.mark.parametrize("gpu", null_gpu.EACH_CAPABILITY)
def test_attention_takes_the_kernel_that_torch_picks_with_the_gpu_or_without(gpu):
    for name, case in ATTENTIONS.items():
        # Older versions do not fuse grouped queries, and then add the mask in place only to a real tensor.
        judged = peak if "bias" in name or ("grouped" in name and torch.__version__ < "2.14") else list
        real = judged(real_changes(case, 64))
        assert judged(traced_changes(case, 64)) == real, name
        assert judged(traced_changes(case, 64, EmulatedGpu(find_gpu(gpu)))) == real, name


RECURRENT = {
    "lstm": (partial(nn.LSTM, 64, 256, 2, dropout=0.1), "89ad306b9b283e35"),
    "small gru": (partial(nn.GRU, 64, 128, 2, bidirectional=True), "5c783367a7d79ce7"),
}


def recurrent(model):
    return around(lambda outputs: outputs[0], 100, 64, model=partial(model, batch_first=True))


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_has_the_peak_that_its_trace_says_and_the_released_signature(name):
    case, signature = recurrent(RECURRENT[name][0]), RECURRENT[name][1]
    assert peak(traced_changes(case, 256)) == pytest.approx(peak(real_changes(case, 256)), rel=0.02)
    assert traced(case, 2).digest[:16] == signature or not torch.__version__.startswith("2.14.")


def test_gpus_that_run_a_step_alike_give_it_one_signature():
    small, big = (traced(KERNELS["bias"], 48, EmulatedGpu(find_gpu(gpu))) for gpu in ("T4", "H100"))
    assert small.digest == big.digest
    assert small.events != big.events


def stepping(step, model=lambda: nn.Linear(8, 8)):
    return hb.Workload(model, lambda size: torch.ones(size, 4, 8), step=step, optimizer=ADAM)


def test_a_scaler_a_stream_and_pinned_memory_leave_a_trace_exact():
    scaler = torch.amp.GradScaler()

    def step(model, batch, optimizer):
        with torch.cuda.stream(torch.cuda.Stream()):
            noise = torch.ones(8).pin_memory().cuda(non_blocking=True)
        noise.record_stream(torch.cuda.current_stream())
        model.flatten_parameters()
        scaler.scale(model(batch + noise)[0].mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    found = trace_of(stepping(step, partial(nn.LSTM, 8, 8)), target=Cuda(0))
    assert found.exact, found.error
    assert found.resident.optimizer >= 2 * found.resident.weights


def test_a_trace_sees_the_scores_of_attention_in_inference_mode():
    def step(model, batch, optimizer):
        with torch.inference_mode():
            F.scaled_dot_product_attention(*[batch.new_ones(1, 1, 1024, 8, dtype=torch.float64)] * 3)
        model(batch).mean().backward()
        optimizer.step()

    assert 1024 * 1024 * 8 in trace_of(stepping(step), target=Cuda(0)).events


def test_a_triton_kernel_is_not_launched_on_a_fake_tensor():
    pytest.importorskip("triton")
    from tests.trace.triton_kernel import zero

    def step(model, batch, optimizer):
        zero[(1,)](batch)
        model(batch).mean().backward()
        optimizer.step()

    def by_its_method(model, batch, optimizer):
        zero.run(batch, grid=(1,), warmup=False)

    assert trace_of(stepping(step), target=Cuda(0)).exact
    assert "data pointer" in trace_of(stepping(by_its_method), target=Cuda(0)).error
