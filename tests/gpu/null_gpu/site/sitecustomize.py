"""Python runs this file at its start. It sets PyTorch up for the null GPU, so that the program needs no change."""

import os
import sys


def set_up():
    from gpu.null_gpu import no_values, values

    (values if os.environ["NULL_GPU_VALUES"] == "1" else no_values).start()


class AfterImportingTorch:
    """Importing it here would slow every Python process, and come before the variables that a program sets for it."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                module.cuda._lazy_call(set_up)  # when CUDA starts

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, AfterImportingTorch())
