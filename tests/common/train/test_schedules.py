import pytest

from common.train.schedules import warmup_constant, warmup_cosine, warmup_inverse_sqrt, warmup_linear


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (lambda done: warmup_cosine(done, 2, 4, floor=0.2), [0, 0.5, 1, 0.6, 0.2, 0.2]),
        (lambda done: warmup_linear(done, 1, 5), [0, 1, 0.75, 0.5, 0.25, 0, 0]),
        (lambda done: warmup_constant(done, 2, start=0.2), [0.2, 0.6, 1, 1]),
        (lambda done: warmup_constant(done, 0), [1, 1]),
        (lambda done: warmup_inverse_sqrt(done, 2), [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5]),
        (lambda done: warmup_inverse_sqrt(done, 0), [1, 1]),
    ],
)
def test_the_curves(schedule, factors):
    assert [schedule(done) for done in range(len(factors))] == pytest.approx(factors)
