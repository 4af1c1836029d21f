from tilewright._helpers import cdiv, next_power_of_2

__all__ = ["cdiv", "next_power_of_2"]
