"""Warp schedules that a program declares, and the roles and mbarriers that they stand for."""
