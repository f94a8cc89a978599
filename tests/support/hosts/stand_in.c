/* Callback pointers of the TFLite Micro stub, which the test sets through ctypes. */
void *stand_in_open, *stand_in_invoke, *stand_in_tensor;
