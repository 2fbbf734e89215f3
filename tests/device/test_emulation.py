"""CUDA's choices on fake CPU tensors. These tests also notice when the private APIs under them change."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence
from torch.utils._python_dispatch import TorchDispatchMode

from hpo_batch.memory.gpus import find_gpu
from hpo_batch.predict.emulation.gpu import EmulatedGpu


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@contextmanager
def emulated(gpu="A100"):
    with (
        EmulatedGpu(find_gpu(gpu)).tracing(),
        FakeTensorMode(allow_non_fake_inputs=True),
        Operations() as seen,
    ):
        yield seen.names


def result_types(device):
    half = torch.empty(2, 4, 4, 4, dtype=torch.bfloat16, device=device)
    full, square, row = half.float(), torch.empty(4, 4, device=device), torch.empty(4, device=device)
    labels = torch.empty(2, 4, 4, dtype=torch.int64, device=device)
    calls = {
        "linear": lambda: F.linear(full, square),
        "conv": lambda: F.conv2d(full, full),
        "einsum": lambda: torch.einsum("abcd,abde->abce", full, full),
        "mv": lambda: torch.mv(square, row),
        "layer_norm": lambda: F.layer_norm(half, [4]),
        "group_norm": lambda: F.group_norm(half, 2),
        "softmax": lambda: half.softmax(-1),
        "softmax in half": lambda: half.softmax(-1, torch.bfloat16),
        "cross_entropy": lambda: F.cross_entropy(half, labels),
        "sum": lambda: half.sum(1),
        "count": lambda: labels.sum(),
        "cumsum": lambda: half.cumsum(1),
        "norm": lambda: half.norm(dim=1),
        "pow": lambda: half**2,
        "exp": lambda: half.exp(),
        "double": lambda: half.double().exp(),
        "mean": lambda: half.mean(),
        "gelu": lambda: F.gelu(half),
        "upsample": lambda: F.interpolate(half, scale_factor=2),
        "reflect": lambda: F.pad(half, [1, 1, 1, 1], "reflect"),
        "pool3d": lambda: F.avg_pool3d(half, 2),
        "cat": lambda: torch.cat([half, half]),
        "widest": lambda: torch.addcmul(half, half, full),
    }
    return {name: call().dtype for name, call in calls.items()}


@pytest.mark.skipif(torch.__version__ < "2.9", reason="a fake convolution asks for the driver")
def test_autocast_gives_the_types_that_torch_gives_on_fake_cuda_tensors():
    """Their forward runs without a GPU, and goes through CUDA's own autocast kernels."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            on_cuda = result_types("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    with emulated(), torch.autocast("cuda", torch.bfloat16):
        assert result_types("cuda") == on_cuda
    with FakeTensorMode(), torch.autocast("cpu", torch.bfloat16):
        assert result_types("cpu") != on_cuda, "the CPU's own policy is back, and it differs"


def test_a_transformer_layer_takes_the_fused_kernels_and_the_multi_tensor_optimizer():
    def train():
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        layer(
            torch.empty(2, 5, 32), src_key_padding_mask=torch.empty(2, 5, dtype=torch.bool)
        ).sum().backward()
        torch.optim.SGD(layer.parameters()).step()

    cuda_only = {"native_dropout", "_scaled_dot_product_efficient_attention_backward", "_foreach_add_"}
    with emulated() as names:
        train()
    assert cuda_only <= names
    with FakeTensorMode(), Operations() as afterwards:
        train()
    assert not cuda_only & afterwards.names


def test_attention_obeys_the_users_choice_of_kernel():
    with emulated() as names, sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(*[torch.empty(2, 4, 7, 16)] * 3)
    assert "bmm" in names


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.1}),
        (nn.LSTM, {"proj_size": 3}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_gives_the_shapes_of_the_real_one(kind, options, is_packed):
    def shapes():
        layer, packed = kind(6, 5, **options), PackedSequence(torch.ones(4, 6), torch.tensor([4]))
        output, state = layer(packed if is_packed else torch.ones(4, 7, 6))
        output = output.data if is_packed else output
        return [part.shape for part in (output, *state)]

    real = shapes()
    with emulated() as names:
        assert shapes() == real
    assert not names & {"mkldnn_rnn_layer", "addmm", "mm"}


def kept_for_backward(run):
    """The distinct storages that autograd saves, by size."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = run()
    result.sum().backward()
    return [tensor.untyped_storage().nbytes() for tensor in kept.values()]


def test_an_rms_norm_keeps_only_its_input():
    with emulated():
        rows = torch.empty(100, 64, requires_grad=True)
        assert kept_for_backward(lambda: nn.RMSNorm(64)(rows)).count(rows.nbytes) == 1


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_is_fused_and_autocast_copies_its_weights_once_for_all_time_steps(kind):
    def unrolled():
        state = None
        with torch.autocast("cuda", torch.float16):
            for _ in range(4):
                state = cell(torch.empty(3, 7), state)
        return state[0]

    with emulated() as names:
        cell = kind(7, 50)
        assert kept_for_backward(unrolled).count(cell.weight_hh.nbytes // 2) == 1
    assert cell.bias_hh.grad.shape == cell.bias_hh.shape
    assert not names & {"sigmoid", "sigmoid_"}


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
def test_a_fused_optimizer_steps(kind):
    with emulated() as names:
        layer = nn.Linear(2, 2)
        layer(torch.empty(2)).sum().backward()
        kind(layer.parameters(), fused=True).step()
    assert f"_fused_{kind.__name__.lower()}_" in names


@pytest.mark.parametrize("shapes", [((8, 4), (2, 4, 12)), ((2, 8, 4), (2, 4, 12)), ((2, 8, 4), (4, 12))])
@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped_mm")
def test_experts_in_float32_give_the_shapes_of_real_ones(shapes):
    def run():
        left, right = (torch.ones(shape, requires_grad=True) for shape in shapes)
        offsets = None if left.ndim == right.ndim else torch.tensor([4, 8], dtype=torch.int32)
        result = F.grouped_mm(left, right, offs=offsets)
        result.backward(torch.ones_like(result))
        return result.shape, result.dtype, left.grad.shape, right.grad.shape

    with emulated():
        faked = run()
    assert faked == run()


def test_cudnns_grid_sampler_gives_the_shapes_of_the_plain_one():
    def shapes(sample):
        image, grid = torch.ones(2, 3, 4, 5, requires_grad=True), torch.ones(2, 6, 7, 2, requires_grad=True)
        result = sample(image, grid)
        return [part.shape for part in (result, *torch.autograd.grad(result.sum(), (image, grid)))]

    with emulated():
        faked = shapes(torch.cudnn_grid_sampler)
    assert faked == shapes(lambda *parts: F.grid_sample(*parts, align_corners=True))


def test_a_gpu_that_is_there_is_left_alone(monkeypatch):
    """An optimizer asks an available GPU whether a graph is being captured, which makes a context."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with emulated():
        assert not torch.cuda.is_available()


def test_real_tensors_compute_as_ever_during_a_trace():
    """A collate function runs beside the fakes."""
    layer, cell, steps = nn.GRU(3, 4), nn.LSTMCell(4, 4), torch.rand(1, 5, 3)

    def compute():
        torch.manual_seed(0)
        hidden = F.rms_norm(cell(F.dropout(layer(steps)[0][0], 0.5))[0], [4])[None, None]
        return F.scaled_dot_product_attention(hidden, hidden, hidden)

    with EmulatedGpu(find_gpu("A100")).tracing():
        during = compute()
    assert torch.equal(during, compute())
