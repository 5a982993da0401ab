"""A skipped update loses no save, spoils no buffer and is no success."""

import samestep
from harness import NOISY, Run
from small_tasks import Plain, trainer


def test_a_save_that_falls_on_a_skipped_update_is_made_up(tmp_path):
    class Stumbling(Plain):
        def phases(self):
            return [
                samestep.Phase("early", self.net[0], self.stumble, before=3),
                samestep.Phase("main", self.net, self.loss),
            ]

        def stumble(self, batch):
            return self.loss(batch) * (float("nan") if self.step == 3 else 1)

    trainer(Stumbling(), tmp_path, checkpoint={"every": 8, "keep": 9}).fit()
    assert Run(tmp_path).saved_steps() == [13, 16, 20]


def test_a_buffer_that_overflows_skips_the_update(tmp_path):
    class Huge(Plain):
        def forward(self, inputs, tokens):
            return self.net(inputs * (1e30 if self.step == 2 else 1))

    trainer(task := Huge(), tmp_path / "once").fit()
    assert task.net[1].running_var.isfinite().all() and len(Run(tmp_path / "once").events("skipped_step")) == 1


def test_a_run_without_any_update_is_no_success(new_run):
    new_run(NOISY, steps=3).start(nproc=2, env={"NAN_LOSS_STEPS": "0,1,2"}).expect_error(1, "Every update")
