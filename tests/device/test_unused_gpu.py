"""A machine whose GPU torch cannot use. The drivers' answers are stood in for."""

import json
import warnings

import pynvml
import pytest
import torch

import hpo_batch as hb
from hpo_batch.cli import app, doctor
from hpo_batch.device import select, unused_gpu
from hpo_batch.device.cuda import Cuda
from hpo_batch.errors import HpoBatchWarning


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine on which ``torch.cuda`` finds nothing."""

    def set_up(
        driver_cuda=None,
        nvml_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
        cuda="13.0",
        other=None,
        visible=None,
    ):
        def start_nvml():
            if not driver_cuda:
                raise pynvml.NVMLError(nvml_error)

        monkeypatch.setattr(pynvml, "nvmlInit", start_nvml)
        replies = {
            "nvmlShutdown": None,
            "nvmlDeviceGetCount": 1,
            "nvmlDeviceGetHandleByIndex": None,
            "nvmlDeviceGetName": "Tesla V100",
            "nvmlSystemGetDriverVersion": "550.54",
            "nvmlSystemGetCudaDriverVersion_v2": driver_cuda,
        }
        for name, reply in replies.items():
            monkeypatch.setattr(pynvml, name, lambda *_, reply=reply: reply)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: other == "mps")
        monkeypatch.setattr(torch.xpu, "is_available", lambda: other == "xpu")
        monkeypatch.setattr(unused_gpu, "_AMD_DRIVER", tmp_path if other == "amd" else tmp_path / "none")
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.delenv("HPO_BATCH_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    select._warn_once.cache_clear()
    return set_up


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"driver_cuda": 12040}, "(Tesla V100), but its driver 550.54 is too old: it runs CUDA 12.4"),
        ({"driver_cuda": 12040, "cuda": None}, "built without CUDA"),
        ({"driver_cuda": 12040, "cuda": "12.8", "visible": ""}, "CUDA_VISIBLE_DEVICES=''"),
        ({"driver_cuda": 13000}, "cannot use it"),
        ({"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "version mismatch"),
        ({"other": "mps"}, "Apple GPU (MPS)"),
        ({"other": "xpu"}, "Intel GPU (XPU)"),
        ({"other": "amd"}, "built without ROCm"),
    ],
)
def test_the_default_prober_and_the_doctor_say_what_they_found(machine, monkeypatch, capsys, settings, found):
    machine(**settings)
    with pytest.warns(HpoBatchWarning, match="Probing the CPU") as caught:
        assert hb.Prober().device == hb.Prober().device == torch.device("cpu")
    assert [(found in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    with pytest.raises(hb.Error) as refusal:
        hb.Prober(device="cuda")
    assert found in str(refusal.value)

    monkeypatch.setattr(doctor, "_worker", lambda device: ("skipped", "", None))
    app(["doctor", "--format", "json"], standalone_mode=False)
    device = json.loads(capsys.readouterr().out)[0]
    assert (device["status"], found in device["detail"]) == ("warning", True)


@pytest.mark.parametrize(
    ("settings", "device"),
    [
        ({}, None),
        ({"nvml_error": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}, None),
        ({"driver_cuda": 12040}, "cpu"),
    ],
)
def test_no_gpu_or_a_cpu_that_was_asked_for_gets_no_warning(machine, settings, device):
    machine(**settings)
    with warnings.catch_warnings(action="error"):
        assert hb.Prober(device=device).device == torch.device("cpu")


def test_a_gpu_that_torch_counts_but_cannot_start_is_refused_with_the_cause(machine, monkeypatch):
    def start(index):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    machine(driver_cuda=12040)
    monkeypatch.setattr(torch.cuda, "get_device_properties", start)
    with pytest.raises(hb.Error, match="Install a build of torch for CUDA 12"):
        Cuda(0).capacity_bytes()


@pytest.mark.null_gpu
def test_on_rocm_the_environment_names_the_version_of_hip(monkeypatch):
    assert "hip" not in Cuda(0).environment().settings  # or every stored row would be missed
    monkeypatch.setattr(torch.version, "hip", "6.4.43482")
    assert Cuda(0).environment().settings["hip"] == "6.4.43482"
