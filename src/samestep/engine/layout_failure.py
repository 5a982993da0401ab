"""Going on without channels-last, when a step fails because of it."""

from samestep.data.source import MicroBatch
from samestep.engine import layout
from samestep.engine.run import Run
from samestep.engine.state import TrainState
from samestep.engine.trial import is_layout_to_blame


def give_up_layout_or_raise(error: Exception, run: Run, state: TrainState, micro_batches: list[MicroBatch]) -> None:
    """A phase commits nothing before its all-reduce, so all processes can begin it again with the weights as built."""
    if not is_layout_to_blame(error, state.tuning.layout, run.world):
        raise error
    layout.note_failure(error, state.step, state.decisions)
    state.buffers.restore()
    state.give_up_layout()
    with run.world.defer_errors():
        for micro in micro_batches:  # the loss may have changed them in place
            micro.batch, micro.copier = run.batches.read(state.step, micro.position), None
