"""lowvram as a model of EleutherAI's lm-evaluation-harness.

Importing this module registers it. Running it is the `lm_eval` command, for where `harness_hook.py` is not installed.
"""

from typing import Any

import lm_eval.models  # noqa: F401  # the harness lists its own models only while it knows of none
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM

from lowvram.answering import Speaker
from lowvram.errors import warn

# Those of the harness's `hf` model that are not about loading. All other arguments go to `lowvram.load`.
_SCORING = (
    "backend", "tokenizer", "truncation", "logits_cache", "softmax_dtype", "max_batch_size", "add_bos_token",
    "prefix_token_id", "think_end_token", "enable_thinking", "chat_template_args",
)  # fmt: skip


@register_model("lowvram")
class LowVramLM(HFLM):
    def __init__(
        self,
        pretrained: str,
        batch_size: int | str = 1,
        max_length: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        """The plan decides the devices. The harness passes `cuda:0` unasked, so only `cpu` is taken as a wish."""
        if str(batch_size).startswith("auto"):
            warn("batch_size is taken as 1, since the harness finds its own by running out of memory. Give a number.")
            batch_size = 1
        scoring = {name: options.pop(name) for name in _SCORING if name in options}
        usual: dict[str, Any] = {"context": max_length, "batch": int(batch_size)}
        speaker = Speaker(pretrained, usual | {"max_memory": {"cpu": 2**60} if device == "cpu" else None} | options)
        model = speaker.load()
        scoring.setdefault("tokenizer", speaker.tokenizer)
        super().__init__(model, batch_size=int(batch_size), max_length=model.lowvram_plan.context, **scoring)

    def get_model_info(self) -> dict[str, Any]:
        plan = self.model.lowvram_plan
        return {"model_num_parameters": plan.parameters, "model_dtype": plan.dtype, "lowvram_plan": plan.summary}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
