"""What the frameworks that compile whole calls share: variables, calls seen from outside, and XLA."""
