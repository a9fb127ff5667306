// Scalars, arrays and lists.
#include "acl/objects/objects.h"
#include "acl/runtime/data_types.h"

using namespace pullback;
using namespace pullback::acl;

namespace {

template <class Handle, class Object, class Element>
Handle* create_sequence(const char* call, const Element* values, uint64_t size) {
  return create_call<Handle>(call, [&] {
    Object object;
    if (values == nullptr) return object;
    if (size > object.values.max_size()) fail("size is {}, which is more than any memory holds", size);
    object.values.assign(values, values + size);
    return object;
  });
}

template <class Object>
aclnnStatus get_size(const char* call, const void* handle, std::string_view name, uint64_t* size) {
  return get_call<Object>(call, handle, name, size, "size", [](const Object& object) { return object.values.size(); });
}

// A member may be null, listed twice or already destroyed.
template <class List, class Member>
aclnnStatus destroy_list(const char* call, const void* handle) {
  if (handle == nullptr) return OK;
  return aclnn_call(call, [&] {
    const auto list = take<List>(handle, "list");
    for (const void* member : list->values) drop<Member>(member);
  });
}

}  // namespace

aclScalar* aclCreateScalar(void* value, aclDataType dataType) {
  return create_call<aclScalar>(__func__, [&] {
    require_pointer(Api::Aclnn, value, "value");
    const auto* bytes = static_cast<const std::byte*>(value);
    return ScalarObject{dataType, {bytes, bytes + facts_of(dataType).bytes}};
  });
}

aclnnStatus aclDestroyScalar(const aclScalar* scalar) { return destroy_call<ScalarObject>(__func__, scalar, "scalar"); }

aclIntArray* aclCreateIntArray(const int64_t* value, uint64_t size) {
  return create_sequence<aclIntArray, IntArray>(__func__, value, size);
}

aclnnStatus aclGetIntArraySize(const aclIntArray* array, uint64_t* size) {
  return get_size<IntArray>(__func__, array, "array", size);
}

aclnnStatus aclDestroyIntArray(const aclIntArray* array) { return destroy_call<IntArray>(__func__, array, "array"); }

aclFloatArray* aclCreateFloatArray(const float* value, uint64_t size) {
  return create_sequence<aclFloatArray, FloatArray>(__func__, value, size);
}

aclnnStatus aclGetFloatArraySize(const aclFloatArray* array, uint64_t* size) {
  return get_size<FloatArray>(__func__, array, "array", size);
}

aclnnStatus aclDestroyFloatArray(const aclFloatArray* array) {
  return destroy_call<FloatArray>(__func__, array, "array");
}

aclBoolArray* aclCreateBoolArray(const bool* value, uint64_t size) {
  return create_sequence<aclBoolArray, BoolArray>(__func__, value, size);
}

aclnnStatus aclGetBoolArraySize(const aclBoolArray* array, uint64_t* size) {
  return get_size<BoolArray>(__func__, array, "array", size);
}

aclnnStatus aclDestroyBoolArray(const aclBoolArray* array) { return destroy_call<BoolArray>(__func__, array, "array"); }

aclTensorList* aclCreateTensorList(const aclTensor* const* value, uint64_t size) {
  return create_sequence<aclTensorList, TensorList>(__func__, value, size);
}

aclnnStatus aclGetTensorListSize(const aclTensorList* list, uint64_t* size) {
  return get_size<TensorList>(__func__, list, "list", size);
}

aclnnStatus aclDestroyTensorList(const aclTensorList* list) {
  return destroy_list<TensorList, TensorObject>(__func__, list);
}

aclScalarList* aclCreateScalarList(const aclScalar* const* value, uint64_t size) {
  return create_sequence<aclScalarList, ScalarList>(__func__, value, size);
}

aclnnStatus aclGetScalarListSize(const aclScalarList* list, uint64_t* size) {
  return get_size<ScalarList>(__func__, list, "list", size);
}

aclnnStatus aclDestroyScalarList(const aclScalarList* list) {
  return destroy_list<ScalarList, ScalarObject>(__func__, list);
}
