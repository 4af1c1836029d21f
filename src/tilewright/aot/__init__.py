"""Ahead-of-time bundles: fatbins, their C wrapper, and loading them. docs/deployment.md is the guide."""
