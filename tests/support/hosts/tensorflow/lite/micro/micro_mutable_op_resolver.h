#include "micro_interpreter.h"
