"""Makes `--model lowvram` known to the `lm_eval` command. lowvram-lm-eval.pth imports it as Python starts.

It waits until the harness lists its own models, so that it has no say in which harness is run.
"""

import sys
from contextlib import suppress


class _Listener:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "lm_eval.models":
            with suppress(ImportError):  # a harness before 0.4.10, which then says that it lacks the model
                from lm_eval.api.registry import model_registry

                if "lowvram" not in model_registry:
                    model_registry.register("lowvram", target="lowvram.harness:LowVramLM")


sys.meta_path.insert(0, _Listener())
