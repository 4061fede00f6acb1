"""Lets Megatron be imported beside a Transformer Engine that lacks its compiled parts."""

import importlib
import sys
import warnings


def hide_if_unusable() -> None:
    """The bare wheel, which is all that the benchmark needs, raises RuntimeError on import, and
    Megatron expects only ImportError. A run that needs Transformer Engine still fails, later."""
    try:
        importlib.import_module("transformer_engine")
    except ImportError:
        pass
    except (RuntimeError, OSError) as error:
        warnings.warn(f"Treating Transformer Engine as absent: {error}", stacklevel=2)
        for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
            del sys.modules[name]
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
