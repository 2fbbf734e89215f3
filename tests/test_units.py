import pytest

import hpo_batch as hb
from hpo_batch.units import parse_budget


@pytest.mark.parametrize(
    ("typed", "size_bytes"),
    [
        ("12GiB", 12 * 2**30),
        ("12 GB", 12 * 10**9),
        ("12g", 12 * 2**30),
        ("12Gi", 12 * 2**30),
        (" 1.5gib ", 3 * 2**29),
        ("512M", 2**29),
        ("80%", 800),
        ("80 %", 800),
        (2**30, 2**30),
        (8e9, 8 * 10**9),
        ("1000000", 10**6),
    ],
)
def test_budgets_as_people_type_them(typed, size_bytes):
    assert parse_budget(typed).bytes_of(1000) == size_bytes


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        (12, '"12GiB"'),
        ("12", '"12GiB"'),
        (0.8, '"80%"'),
        (24000, '"24000MiB"'),
        (-(2**30), "negative"),
        ("-1GiB", "negative"),
        ("0%", "positive"),
        (float("nan"), "finite"),
        ("120%", "whole device"),
        ("12 parsecs", "not a size"),
        ("1,5GB", "not a size"),
        (True, "not a size"),
    ],
)
def test_a_bad_budget_names_the_cause(typed, cause):
    with pytest.raises(hb.Error, match=cause):
        parse_budget(typed)
