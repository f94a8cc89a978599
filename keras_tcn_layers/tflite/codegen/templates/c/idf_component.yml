# Written by keras-tcn-layers; exporting again replaces this file, unless this line is removed.
dependencies:
  espressif/esp-tflite-micro: "^1.4.0"
