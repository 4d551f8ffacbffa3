// Just enough of NVML for TensorFlow to list a GPU, and of cuDNN for XLA to start.
#include <cudnn_version.h>
#include <library_types.h>
#include <nvml.h>

#include <cstdio>

#include "state.h"

namespace stand_in {
namespace {

template <class T, class Value>
nvmlReturn_t Answer(T* destination, Value value) {
  Give(destination, value);
  return NVML_SUCCESS;
}

}  // namespace

extern "C" {

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }
const char* nvmlErrorString(nvmlReturn_t) { return "stand-in"; }

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char*, nvmlDevice_t* device) {
  return Answer(device, new char);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkGeneration(nvmlDevice_t, unsigned* generation) {
  return Answer(generation, 4);
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t, unsigned* lanes) {
  return Answer(lanes, 16);
}

// Asked for the number of NVLinks.
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t, int, nvmlFieldValue_t* field) {
  field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
  return Answer(&field->value.uiVal, 0);
}

nvmlReturn_t nvmlSystemGetDriverVersion(char* version, unsigned length) {
  std::snprintf(version, length, "580.65.06");
  return NVML_SUCCESS;
}

int cudnnCreate(void** handle) { return Give(handle, new char); }
int cudnnDestroy(void*) { return 0; }
int cudnnSetStream(void*, void*) { return 0; }
size_t cudnnGetVersion() { return CUDNN_VERSION; }

int cudnnGetProperty(libraryPropertyType part, int* value) {
  const int version[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return Give(value, version[part]);
}

}  // extern "C"
}  // namespace stand_in
