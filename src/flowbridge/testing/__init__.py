"""Test a service without a broker. Connector authors want `flowbridge.testing.contract`."""

from flowbridge.testing.harness import DeadLetter, Harness

__all__ = ["DeadLetter", "Harness"]
