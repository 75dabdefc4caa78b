"""Turns what our hooks inside a Java or Julia process send into captures."""
