/* Pullback has no graph engine, so it returns none of its codes. Programs may still include this header. */
#pragma once
