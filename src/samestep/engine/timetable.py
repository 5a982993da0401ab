"""At which steps to log, evaluate and save."""

from samestep.engine.agreement import Agreement
from samestep.engine.setup import Setup
from samestep.units import Beat


class Timetable:
    def __init__(self, setup: Setup, agreement: Agreement) -> None:
        config, size = setup.config, setup.size
        self._agreement = agreement
        intervals = {"log": config.log.every, "save": config.checkpoint.every, "spare": config.checkpoint.keep_every}
        self._beats = {name: Beat(every, size) for name, every in intervals.items() if every and not every.is_time}
        rules = [(rule.after.steps(size), Beat(rule.every, size)) for rule in config.eval.every]
        self._eval_rules = sorted(rules, key=lambda rule: -rule[0])

    def is_due(self, name: str, step: int) -> bool:
        """Ask once a step: an interval in minutes starts again when it has been found due."""
        return self._beats[name].falls_on(step) if name in self._beats else self._agreement.take_clock(name)

    def evaluates_at(self, step: int) -> bool:
        for after, beat in self._eval_rules:
            if step >= after:
                return beat.falls_on(step)
        return False
