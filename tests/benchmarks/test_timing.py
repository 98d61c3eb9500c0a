import pytest

from benchmarks import timing


def test_measure_gives_seconds_a_call_without_the_warm_up(monkeypatch):
    clock = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(clock))
    slow_start = iter([100])
    times = timing.measure(lambda: clock.append(next(slow_start, 0.01)), lambda: clock.append(0.3), rounds=2)
    assert times == pytest.approx([0.01, 0.3])


def test_the_table_says_whether_a_target_is_met(capsys):
    timing.print_table(
        [timing.Row("a", 0.001, "peer", 0.003, 2), timing.Row("b", 1, "peer", 1.5, 2), timing.Row("c", 0.002)]
    )
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "| CPU | a | 1 | peer | 3 | 3.0x | 2x, met |  |",
        "| CPU | b | 1,000 | peer | 1,500 | 1.5x | 2x, MISSED |  |",
        "| CPU | c | 2 |  |  |  |  |  |",
    ]
