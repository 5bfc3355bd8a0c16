"""Makes `--model lowvram` known to the `lm_eval` command, without importing torch. lowvram-lm-eval.pth imports it."""

from contextlib import suppress

with suppress(ImportError):  # a harness that is absent, or older than 0.4.10, says so itself
    import lm_eval.models  # noqa: F401  # the harness lists its own models only while it knows of none
    from lm_eval.api.registry import model_registry

    model_registry.register("lowvram", target="lowvram.harness:LowVramLM")
