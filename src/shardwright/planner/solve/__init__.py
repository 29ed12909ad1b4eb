"""How the choice is made."""
