# Written by keras-tcn-layers; exporting again replaces this file, unless this line is removed.
file(GLOB tcn_sources "${CMAKE_CURRENT_LIST_DIR}/tcn_*.c" "${CMAKE_CURRENT_LIST_DIR}/tcn_*_run.cpp")
if(ESP_PLATFORM)
  # ESP-IDF: this directory is a component in components/. idf_component.yml fetches the dependency.
  idf_component_register(SRCS ${tcn_sources} INCLUDE_DIRS . REQUIRES esp-tflite-micro)
  return()
endif()

if(TARGET zephyr_interface)
  # Zephyr adds TFLite Micro's include paths and flags to `app` when CONFIG_TENSORFLOW_LITE_MICRO is set.
  target_sources(app PRIVATE ${tcn_sources})
  target_include_directories(app PRIVATE "${CMAKE_CURRENT_LIST_DIR}")
  target_link_libraries(app PRIVATE $<TARGET_NAME_IF_EXISTS:tflm::micro>)
  return()
endif()

# Other projects: call add_subdirectory() on this directory and link to `tcn`.
enable_language(C CXX)
add_library(tcn STATIC ${tcn_sources})
target_include_directories(tcn PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
target_compile_features(tcn PRIVATE c_std_11 cxx_std_17)
# The TFLite Micro target must export its include paths and flags. It may be defined before or after this one.
if(TCN_MICRO_TARGET)
  target_link_libraries(tcn PRIVATE ${TCN_MICRO_TARGET})
else()
  foreach(micro_target IN ITEMS tflm::micro pico-tflmicro tflite-micro)
    target_link_libraries(tcn PRIVATE $<TARGET_NAME_IF_EXISTS:${micro_target}>)
  endforeach()
endif()
