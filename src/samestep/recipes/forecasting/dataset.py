"""One split as a data set."""

import samestep
from samestep.recipes.forecasting.augment import Augmentation
from samestep.recipes.forecasting.batch import Sample
from samestep.recipes.forecasting.design import Design
from samestep.recipes.forecasting.memo import Memo
from samestep.recipes.forecasting.records import AS_RECORDED, Replay
from samestep.recipes.forecasting.scene import Scene
from samestep.recipes.forecasting.source import Source
from samestep.recipes.forecasting.splits import scene_id


class Scenes:
    def __init__(self, source: Source, split: str, design: Design, augmentation: Augmentation | None = None) -> None:
        self.source, self.split = source, source.splits[split]
        self._design, self._augmentation = design, augmentation
        self._memo = Memo(len(self))

    def __len__(self) -> int:
        return len(self.split.entries)

    def file_of(self, index: int) -> str:
        return str(self.split.tracks_file(index))

    def __getitem__(self, index: int) -> Sample:
        scene = self._scene(index, AS_RECORDED)  # in any case, so that a bad file fails in the same way each time
        if self._augmentation is not None:
            if (replay := self._augmentation.draw_replay()) != AS_RECORDED:
                scene = self._scene(index, replay)
            scene = self._augmentation(scene, self.source.version)
        return Sample(index, scene_id(self.split.tracks_file(index)), scene)

    def _scene(self, index: int, replay: Replay) -> Scene:
        return self._memo.get((index, replay), lambda: self._read(index, replay))

    def _read(self, index: int, replay: Replay) -> Scene:
        scene = self.source.read(self.split, index, replay)
        real = scene.future_real[0]
        if replay == AS_RECORDED and not real.all():
            reason = (
                f"the agent's future has only {real.sum()} of its {len(real)} steps"
                if real.any()
                else "the scene has no future, like those of the test split, so it can be neither trained on nor scored"
            )
            raise samestep.SampleError(self.split.tracks_file(index), reason)
        return self._design.tokens_of(scene)
