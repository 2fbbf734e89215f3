import pytest
import torch

from hpo_batch.cli.params import TypedTrial
from hpo_batch.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:Choices for a categorical")

INT, FLOAT = ("int", 8, 512), ("float", 0, 10)


def among(*choices):
    return "categorical", choices


def suggested(distribution, typed):
    kind, *arguments = distribution
    trial = TypedTrial({"x": typed})
    value = getattr(trial, f"suggest_{kind}")("x", *arguments)
    assert trial.params == {"x": value}
    return value


@pytest.mark.parametrize(
    ("distribution", "typed", "meant"),
    [
        (INT, "064", 64),
        (INT, "1e2", 100),
        (INT, '"64"', 64),
        (("int", 0, 2**62), str(2**60 + 1), 2**60 + 1),
        (FLOAT, "1", 1.0),
        (FLOAT, ".5", 0.5),
        (among("18", "50", "None"), "18", "18"),
        (among("18", "50", "None"), '"18"', "18"),
        (among("18", "50", "None"), "None", "None"),
        (among("18", 18), "18", 18),
        (among(8, 16), "'16'", 16),
        (among(None, 8), "null", None),
        (among(True, False), "false", False),
        (among(0.001, 0.1), "1e-3", 0.001),
        (among("relu", "gelu"), "ReLU", "relu"),
        (among((8, 8), (4,)), "(8,8)", (8, 8)),
        (among((8, 8), (4,)), "[8, 8]", (8, 8)),
        (among(torch.nn.ReLU, torch.nn.GELU), "GELU", torch.nn.GELU),
    ],
)
def test_a_value_follows_its_distribution(distribution, typed, meant):
    assert repr(suggested(distribution, typed)) == repr(meant)


@pytest.mark.parametrize(
    ("distribution", "typed", "cause"),
    [
        (INT, "64.7", "whole number"),
        (INT, "inf", "must be a number"),
        (FLOAT, "nan", "must be a number"),
        (INT, "1,024", "must be a number"),
        (FLOAT, "0,5", "must be a number"),
        (among(8, 16), "12", "one of 8, 16"),
        (among("Adam", "ADAM"), "adam", "one of"),
    ],
)
def test_any_other_value_is_refused(distribution, typed, cause):
    with pytest.raises(UsageError, match=cause):
        suggested(distribution, typed)


def test_a_logarithmic_parameter_is_above_zero():
    with pytest.raises(UsageError, match="lr=0 must be above 0"):
        TypedTrial({"lr": "0"}).suggest_float("lr", 1e-5, 1, log=True)
