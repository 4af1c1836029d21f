from tilewright.compat.rewriting import ir_transform, post_order_visit

__all__ = ["ir_transform", "post_order_visit"]
