// Runs an ONNX file from C++, with the torch_kernels library registered.
//
//   run_model LIBRARY MODEL [cuda] < inputs
//
// For each of the model's inputs in turn, the standard input has its sizes and then its values.
// Inputs are float or int64, and so are the outputs, which are printed in the same form.
#include <onnxruntime_cxx_api.h>

#include <iomanip>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

template <class Function>
void with_elements(Ort::Value& tensor, Function function) {
  const auto info = tensor.GetTensorTypeAndShapeInfo();
  const auto each = [&](auto* first) {
    for (size_t i = 0; i < info.GetElementCount(); ++i) function(first[i]);
  };
  switch (info.GetElementType()) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return each(tensor.GetTensorMutableData<float>());
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64:
      return each(tensor.GetTensorMutableData<int64_t>());
    default:
      throw std::runtime_error("this example handles float and int64 tensors");
  }
}

Ort::Value read_input(const std::string& name, const Ort::TypeInfo& type) {
  const auto read = [&](auto& number) {
    if (!(std::cin >> number)) throw std::runtime_error("expected more numbers for " + name);
  };
  const auto info = type.GetTensorTypeAndShapeInfo();
  std::vector<int64_t> shape(info.GetDimensionsCount());
  for (int64_t& size : shape) read(size);
  Ort::AllocatorWithDefaultOptions allocator;
  auto tensor =
      Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), info.GetElementType());
  with_elements(tensor, read);
  return tensor;
}

void print(Ort::Value& tensor) {
  for (int64_t size : tensor.GetTensorTypeAndShapeInfo().GetShape()) std::cout << size << ' ';
  std::cout << '\n' << std::setprecision(9);
  with_elements(tensor, [](auto value) { std::cout << value << ' '; });
  std::cout << '\n';
}

std::vector<const char*> pointers_to(const std::vector<std::string>& names) {
  std::vector<const char*> pointers;
  for (const std::string& name : names) pointers.push_back(name.c_str());
  return pointers;
}

void run(const char* library, const char* model, bool on_cuda) {
  Ort::Env environment(ORT_LOGGING_LEVEL_WARNING, "run_model");
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);  // The only line that torch_kernels adds.
  if (on_cuda) options.AppendExecutionProvider_CUDA(OrtCUDAProviderOptions{});
  Ort::Session session(environment, model, options);

  const auto input_names = session.GetInputNames(), output_names = session.GetOutputNames();
  std::vector<Ort::Value> inputs;
  for (size_t i = 0; i < input_names.size(); ++i) {
    inputs.push_back(read_input(input_names[i], session.GetInputTypeInfo(i)));
  }
  auto outputs = session.Run(Ort::RunOptions{}, pointers_to(input_names).data(), inputs.data(),
                             inputs.size(), pointers_to(output_names).data(), output_names.size());
  for (Ort::Value& output : outputs) print(output);
}

}  // namespace

int main(int argc, char** argv) {
  const bool on_cuda = argc == 4 && std::string(argv[3]) == "cuda";
  if (argc != 3 && !on_cuda) {
    std::cerr << "usage: run_model LIBRARY MODEL [cuda] < inputs\n";
    return 2;
  }
  try {
    run(argv[1], argv[2], on_cuda);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
