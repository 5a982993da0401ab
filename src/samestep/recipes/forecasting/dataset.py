"""One split as a data set."""

import samestep
from samestep.recipes.forecasting.augment import Augmentation
from samestep.recipes.forecasting.batch import Sample
from samestep.recipes.forecasting.network import Design
from samestep.recipes.forecasting.scene import Scene, moving_actors, nearest_tokens
from samestep.recipes.forecasting.source import Source

# A small data set comes round every few seconds, and reading it again would rival the network's own time.
_MOST_SCENES_IN_MEMORY = 1000


class Scenes:
    def __init__(
        self,
        source: Source,
        split: str,
        design: Design,
        *,
        needs_future: bool = True,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.source, self.split = source, source.splits[split]
        self._design, self._needs_future, self._augmentation = design, needs_future, augmentation
        self._kept: dict[tuple[int, bool], Scene] = {}

    def __len__(self) -> int:
        return len(self.split.entries)

    def __getitem__(self, index: int) -> Sample:
        scene = self._scene(index, backwards=False)  # in any case, so that a bad file fails in the same way each time
        if self._augmentation is not None:
            if self._augmentation.draw_backwards():
                scene = self._scene(index, backwards=True)
            scene = self._augmentation(scene, self.source.version)
        return Sample(index, self.split.scene_id(index), scene)

    def _scene(self, index: int, backwards: bool) -> Scene:
        scene = self._kept.get((index, backwards)) or self._read(index, backwards)
        if len(self) <= _MOST_SCENES_IN_MEMORY:
            self._kept[index, backwards] = scene
        return scene

    def _read(self, index: int, backwards: bool) -> Scene:
        scene = self.source.read(self.split, index, backwards=backwards)
        real = scene.future_real[0]
        if self._needs_future and not backwards and not real.all():
            reason = (
                f"the agent's future has only {real.sum()} of its {len(real)} steps"
                if real.any()
                else "the scene has no future, like those of the test split, so it can be neither trained on nor scored"
            )
            raise samestep.SampleError(self.split.tracks_file(index), reason)
        return nearest_tokens(moving_actors(scene, self._design.min_travel), self._design.max_tokens)
