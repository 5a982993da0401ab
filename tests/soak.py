"""Breaks real jobs in many ways, at random, and checks that each run still ends with the bits of an unbroken one.

Usage: unshare --map-root-user --mount python tests/soak.py [FAULTS [SEED]]. The mounts are two small disks to fill.
The seed chooses the faults and their delays; where they find the job is up to the scheduler.
"""

import collections
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"

import psutil

from harness import NOISY, Command, Run, assert_same_bits, make_run, wait_until

# A save at every step and only one kept, so that many faults fall inside a save or a prune.
CONFIG = {**NOISY, "bitwise": True, "steps": 60, "threads": 1, "checkpoint": {"every": 1, "keep": 1}}
FREEZE_TIMEOUT = 5
# Those that a job must outlast, and those that may end it, each with its share.
PASSING = {"pause a rank": 3, "pause a worker": 2, "pause all": 2, "fill the mirror": 3, "delete the mirror": 1}
ENDING = {"kill a rank": 8, "kill a worker": 5, "kill the launcher": 5, "kill all": 8, "fill the disk": 8}
ENDING |= {"ask to stop": 4, "freeze a rank": 1, "kill all and lose the disk": 1}
STATUSES = {"kill": (1, -signal.SIGKILL), "fill": (1, 2), "ask": (75,), "freeze": (1,)}


class Disk:
    def __init__(self, path):
        self.path, self._ballast = path, path / "ballast"
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", path], check=True)

    def fill(self, spare_pages):
        with self._ballast.open("ab", buffering=0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(max(file.tell() - 4096 * spare_pages, 0))

    def free(self):
        self._ballast.unlink(missing_ok=True)


class Soak:
    def __init__(self, folder, seed):
        self.folder, self.chance, self.tally = folder, random.Random(seed), collections.Counter()
        self.mirror_is_intact = True  # deleting it may leave half of a checkpoint that was on its way
        self.runs = self.starts = self.inside_a_save = 0
        self.disk, self.mirror_disk = Disk(folder / "disk"), Disk(folder / "mirror")
        self.mirror = Run(self.mirror_disk.path / "run")
        self.reference = make_run(folder, "unbroken", CONFIG).train()
        self.run = Run(self.disk.path / "run", self.reference.config)

    def draw(self, shares):
        return self.chance.choices(list(shares), list(shares.values()))[0]

    def start(self, nproc, workers, timeout):
        settings = [f"workers={workers}", f"timeout={timeout}", f"checkpoint.mirror={self.mirror.out}"]
        self.starts, self.started = self.starts + 1, time.time()
        return Command(["train", self.run.config, *settings, "--out", self.run.out, "--nproc", nproc], self.folder)

    def steps_of(self, kind):
        """In the latest job's events."""
        return [event["step"] for event in self.run.events(kind) if event["time"] >= self.started]

    def one_run(self, faults):
        nproc, saved = 0, 0
        while self.tally.total() < faults:
            fault = self.draw(ENDING)
            counts = (2, 3) if "launcher" in fault else (1, 2, 3)
            nproc = self.chance.choice([count for count in counts if count != nproc])
            if self.one_start(fault, nproc, saved) == 0:
                break
            saved = max([saved, *self.steps_of("save")])
            if "lose" in fault:
                shutil.rmtree(self.run.out, ignore_errors=True)
                whole = self.mirror.out.glob("checkpoints/step-????????/manifest.json")
                saved = max((int(path.parent.name[5:]) for path in whole), default=0) * self.mirror_is_intact
        else:
            self.start(1, 0, 600).expect(0)
        self.check_finished()
        for place in (self.run.out, self.mirror.out):
            shutil.rmtree(place, ignore_errors=True)
        self.runs += 1

    def one_start(self, fault, nproc, saved):
        """Up to two faults that pass, and then one that may end the job."""
        chance = self.chance
        # A job that is still starting has no workers, does not listen for signals yet, and may take its time.
        is_early = chance.random() < 0.1 and fault in ("kill a rank", "kill the launcher", "kill all", "fill the disk")
        passing = [self.draw(PASSING) for _ in range(0 if is_early or "freeze" in fault else chance.randrange(3))]
        workers = int(any("worker" in name for name in (fault, *passing)))
        command = self.start(nproc, workers, FREEZE_TIMEOUT if "freeze" in fault else 600)
        if is_early:
            time.sleep(chance.uniform(0, 0.5))
        else:
            wait_until(lambda: self.steps_of("start") or command.has_ended, 200)
            self.await_a_save(command, chance.randrange(2) or workers)
        for name in passing:
            if self.inflict(name, command, nproc):
                self.await_a_save(command)
        if "freeze" in fault:  # a rank whose last heartbeat is from its start is given ten minutes
            time.sleep(1)
        has_hit = self.inflict(fault, command, nproc)
        status = command.wait(700 if "freeze" in fault else 200)  # fails if the job hangs
        wait_until(lambda: not command.processes(), 60)
        allowed = STATUSES[fault.split()[0]] if has_hit or "freeze" in fault else ()
        assert status in (0, *allowed), f"status {status} after {[*passing, fault]}:\n{command.output}"
        self.check_attempt(status, command.output, saved)
        if status == 0 and "Finished at" in command.output and not any("mirror" in name for name in passing):
            assert self.mirror.summary()["status"] == "finished", command.output
        self.mirror_is_intact = "delete the mirror" not in passing and (self.mirror_is_intact or status in (0, 75))
        self.disk.free(), self.mirror_disk.free()
        return status

    def await_a_save(self, command, saves=1):
        newest = max(self.run.saved_steps(), default=0)
        wait_until(lambda: max(self.run.saved_steps(), default=0) >= newest + saves or command.has_ended, 200)
        time.sleep(self.chance.uniform(0, 0.02))

    def is_inside_a_save(self):
        return any(path.suffix for path in self.run.out.glob("checkpoints/*"))

    def await_writing(self):
        """Random moments seldom fall inside a save."""
        deadline = time.monotonic() + 0.3
        while time.monotonic() < deadline and not self.is_inside_a_save():
            time.sleep(0.001)

    def inflict(self, fault, command, nproc):
        """Returns whether it has found its victim alive. Only then does it count."""
        try:
            launcher = psutil.Process(command.pid)
            everyone = [launcher, *launcher.children(recursive=True)]
            parents = {process.pid: process.ppid() for process in everyone}
            ranks = [launcher] if nproc == 1 else [each for each in everyone if parents[each.pid] == command.pid]
            workers = [each for each in everyone if parents[each.pid] in [rank.pid for rank in ranks]]
            among = {"rank": ranks, "worker": workers, "launcher": [launcher], "stop": [launcher, *ranks]}
            if self.chance.random() < 0.4:
                self.await_writing()
            if (candidates := among.get(fault.split()[-1])) == [] or command.has_ended:
                return False
            self.strike(fault, everyone if candidates is None else [self.chance.choice(candidates)], command)
        except psutil.NoSuchProcess:  # the job has just finished
            return False
        self.tally[fault] += 1
        return True

    def strike(self, fault, victims, command):
        def send(number):
            for victim in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.send_signal(number)

        if fault.startswith("kill"):
            send(signal.SIGKILL)
        elif fault == "ask to stop":
            send(self.chance.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]))
        elif fault.startswith("pause"):
            send(signal.SIGSTOP), time.sleep(self.chance.uniform(0.02, 0.4)), send(signal.SIGCONT)
        elif fault == "freeze a rank":  # the others must end the job; alone, it may go on
            send(signal.SIGSTOP)
            if victims[0].pid == command.pid:
                time.sleep(FREEZE_TIMEOUT + 1), send(signal.SIGCONT)
        elif fault == "delete the mirror":
            shutil.rmtree(self.mirror.out, ignore_errors=True)
        else:
            (self.disk if fault == "fill the disk" else self.mirror_disk).fill(self.chance.randrange(4))

    def check_attempt(self, status, output, saved):
        assert "damaged" not in output and "rescued" not in output, output
        assert status != 2 or "No space left" in output, output
        for step in self.steps_of("start"):
            assert step >= saved, f"the checkpoint of step {saved} was lost:\n{output}"
        if status == 75:
            assert self.run.summary()["step"] in self.run.saved_steps(), output
        for place in (self.run, self.mirror):
            if (place.out / "summary.json").exists() and place.summary()["status"] == "finished":
                assert_same_bits(place, self.reference)
        self.inside_a_save += self.is_inside_a_save()

    def check_finished(self):
        assert self.run.summary()["status"] == "finished" and self.run.saved_steps()[-1] == CONFIG["steps"]
        assert_same_bits(self.run, self.reference)


def main(faults=1000, seed=0):
    folder = Path(tempfile.mkdtemp(prefix="samestep-soak-"))  # it stays after a failure
    soak = Soak(folder, seed)
    try:
        while soak.tally.total() < faults:
            soak.one_run(faults)
            print(f"{soak.tally.total()} faults, {soak.starts} starts, {soak.runs} runs", flush=True)
    except BaseException:
        for command in Command.running:
            command.kill()
        for disk in (soak.disk, soak.mirror_disk):
            disk.free()
            shutil.copytree(disk.path, f"{disk.path}-at-failure")
        print(f"See {folder}")
        raise
    finally:
        print(*(f"{count:5}  {fault}" for fault, count in sorted(soak.tally.items())), sep="\n")
    subprocess.run(["umount", soak.disk.path, soak.mirror_disk.path], check=True)
    shutil.rmtree(folder)
    print(
        f"{soak.tally.total()} faults; {soak.inside_a_save} jobs ended inside a save; {soak.runs} runs, all the same."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
