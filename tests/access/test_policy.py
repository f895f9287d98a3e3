import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hushfleet.access.abe import attributes, policy
from hushfleet.support.errors import InputError

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


@pytest.mark.parametrize(
    ("text", "canonical", "admitted", "denied"),
    [
        ("role:doctor and site:a", "role:doctor and site:a", ["role:doctor", "site:a"], ["role"]),
        ("a And b", "a and b", ["A", "b"], ["a"]),
        ("ward_1 and ward_2", "ward_1 and ward_2", ["ward_1", "ward_2"], ["ward_1"]),
        ("level>=3", "level >= 3", ["level=4"], ["level=2", "level"]),
        ("2 OF (a,b , c)", "2 of (a, b, c)", ["a", "c"], ["b"]),
        ("((a or (b and c)))", "a or (b and c)", ["b", "c"], ["b"]),
        ("Site:MU\u0308NCHEN-1.a", "site:münchen-1.a", ["site:München-1.A"], ["site:munchen-1.a"]),
        ("android or oracle", "android or oracle", ["oracle"], ["roid"]),
        ("स्थान:दिल्ली", "स्थान:दिल्ली", ["स्थान:दिल्ली"], ["स्थान"]),
    ],
)
def test_a_policy_means_what_it_says(text, canonical, admitted, denied):
    parsed = policy.parse(text)
    assert parsed.text == canonical
    assert policy.parse(parsed.text) == parsed
    assert parsed.admits(admitted)
    assert not parsed.admits(denied)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a or b and c", "position 8: 'and' and 'or' are mixed"),
        ("a) and b", "position 2"),
        ("", "position 1: it is empty"),
        ("a and", "position 6: it ends too soon"),
        ("a b", "position 3"),
        ("not a", "position"),
        ("role: doctor", "position"),
        ("a & b", "position 3"),
        ("a\u200bb", "position 1"),
        ("4 of (a, b, c)", "position 1: the count"),
        ("0 of (a)", "position 1: the count"),
        ("site = leeds", "position 8: .*name:value"),
        ("x < 0", "position 3: no value"),
        ("x >= 4294967296", "position 6"),
        ("a" * 129, "longer than 128"),
        ("a or " * 2000 + "a", "longer than 8,192"),
        ("a or " * 600 + "a", "more than 512 rows"),
        ("a or (" * 17 + "a" + ")" * 17, "more than 16 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_policy_is_refused_with_the_position(text, message):
    with pytest.raises(InputError, match=message):
        policy.parse(text)


NUMBERS = st.integers(0, 20) | st.integers(0, 2**32 - 1) | st.just(2**32 - 1)


@given(st.sampled_from(list(OPERATORS)), NUMBERS, NUMBERS, st.integers(-2, 2))
def test_comparisons_agree_with_integers(sign, limit, value, step):
    if (sign, limit) not in (("<", 0), (">", 2**32 - 1)):
        parsed = policy.parse(f"n {sign} {limit}")
        for held in (value, min(max(limit + step, 0), 2**32 - 1)):
            assert parsed.admits([f"n={held}"]) == OPERATORS[sign](held, limit)
        assert not parsed.admits(["other=3"])


def test_an_integer_attribute_has_one_value():
    with pytest.raises(InputError, match="two values"):
        attributes.normalise(["level=4", "Level=3"])
