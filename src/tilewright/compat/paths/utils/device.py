def get_current_device() -> int | str:
    """What to pass to PyTorch as `device=`."""
    import torch

    return torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
