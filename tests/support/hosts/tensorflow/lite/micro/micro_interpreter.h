// A stub of TFLite Micro that forwards each call to the test, which runs the real interpreter.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };
enum TfLiteType { kTfLiteFloat32 = 1, kTfLiteInt32 = 2, kTfLiteInt16 = 7, kTfLiteInt8 = 9 };
#define TF_LITE_ENSURE_STATUS(call) if ((call) != kTfLiteOk) return kTfLiteError

// As in the real library, the flag changes the order of the fields.
struct TfLiteTensor {
#ifdef TF_LITE_STATIC_MEMORY
  struct { void* data; } data;
  size_t bytes;
  TfLiteType type;
#else
  TfLiteType type;
  struct { void* data; } data;
  size_t bytes;
#endif
};

extern "C" {
extern int (*stand_in_open)(const void* model);
extern int (*stand_in_invoke)(const void* model);
extern TfLiteTensor* (*stand_in_tensor)(const void* model, int is_output, int index);
}

namespace tflite {
inline const void* GetModel(const void* data) { return data; }
struct MicroAllocator {
  static MicroAllocator* Create(uint8_t* arena, size_t) { return reinterpret_cast<MicroAllocator*>(arena); }
};
struct MicroResourceVariables {
  static MicroResourceVariables* Create(MicroAllocator*, int) { return nullptr; }
};
// The typed kernels that every supported library declares.
struct Registration {};
constexpr Registration get_registration() { return {}; }
constexpr auto Register_ADD_INT8 = get_registration, Register_ADD_INT16 = get_registration,
               Register_AVERAGE_POOL_2D_INT8 = get_registration, Register_MAX_POOL_2D_INT8 = get_registration,
               Register_CONV_2D_INT8 = get_registration, Register_CONV_2D_INT16 = get_registration,
               Register_DEPTHWISE_CONV_2D_INT8 = get_registration, Register_DEPTHWISE_CONV_2D_INT16 = get_registration,
               Register_FULLY_CONNECTED_INT8 = get_registration, Register_FULLY_CONNECTED_INT16 = get_registration,
               Register_SOFTMAX_INT8 = get_registration, Register_SOFTMAX_INT16 = get_registration;
template <int max_op_count>
struct MicroMutableOpResolver {
  int op_count = 0;
  TfLiteStatus Add(const Registration& = {}) { return ++op_count <= max_op_count ? kTfLiteOk : kTfLiteError; }
};
struct MicroInterpreter {
  const void* model;
  template <class Resolver>
  MicroInterpreter(const void* model, Resolver&, MicroAllocator*, MicroResourceVariables*) : model(model) {}
  TfLiteStatus AllocateTensors() { return stand_in_open(model) ? kTfLiteError : kTfLiteOk; }
  TfLiteStatus Invoke() { return stand_in_invoke(model) ? kTfLiteError : kTfLiteOk; }
  TfLiteTensor* input(int i) { return stand_in_tensor(model, 0, i); }
  TfLiteTensor* output(int i) { return stand_in_tensor(model, 1, i); }
};
}  // namespace tflite
