"""The client checks recipes, starts and revises runs, and watches them."""
