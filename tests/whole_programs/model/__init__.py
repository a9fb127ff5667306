"""Runs a program in plain Python, with no code of Pullback's, and with the iterations of each loop in order.

Values carry marks that say where they have been, from which follow the errors that a program may get. They carry no
derivatives: those come from finite differences.
"""
