#pragma once
#include "../micro_interpreter.h"

namespace tflite {
constexpr auto Register_MUL_INT8 = get_registration;
}  // namespace tflite
