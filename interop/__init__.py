"""Exchanges events with programs that are built on other CloudEvents libraries."""
