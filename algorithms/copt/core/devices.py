"""Which device this installation of torch can really train on."""

import warnings

import torch


def gpu_problem() -> str | None:
    """Why this torch cannot train on a GPU here, or None if it can.

    A GPU may be listed and still be unusable, because its driver or its architecture is too old for this build. So
    this runs a small product on it, which starts CUDA in the calling process.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:  # torch gives the cause only as a warning
        try:
            if torch.cuda.is_available():
                ones = torch.ones(2, 2, device="cuda")
                (ones @ ones).sum().item()
                return None
            cause = "it finds no GPU" if torch.backends.cuda.is_built() else "it was built without CUDA"
        except (RuntimeError, AssertionError) as error:
            cause = str(error).strip().partition("\n")[0]
    details = "".join(" " + " ".join(str(warning.message).split()) for warning in caught or ())
    return f"torch {torch.__version__} cannot use a GPU: {cause.rstrip('.')}.{details}"


def best_device() -> str:
    """`cuda` if a GPU works, and otherwise `cpu`."""
    return "cpu" if gpu_problem() else "cuda"
