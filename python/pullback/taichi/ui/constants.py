"""The names of events, mouse buttons and keys. A key that types a character has that for its name, in lower case."""

PRESS, RELEASE = "Press", "Release"
LMB, MMB, RMB = "LMB", "MMB", "RMB"
SHIFT, CTRL, ALT = "Shift", "Control", "Alt"
UP, DOWN, LEFT, RIGHT = "Up", "Down", "Left", "Right"
ESCAPE, RETURN, TAB, BACKSPACE, SPACE, CAPSLOCK = "Escape", "Return", "Tab", "BackSpace", " ", "CapsLock"
