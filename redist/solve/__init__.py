"""Chooses: grows a graph of candidate steps, in which OR-Tools finds the cheapest path."""
