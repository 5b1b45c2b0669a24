#include "data/files/safetensors.h"

#include <cstring>
#include <random>

#include "support/devices.h"
#include "support/scratch.h"

namespace heed::test {
namespace {

std::string file_of(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
         std::string(data_bytes, 'x');
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return message('"', name, R"(":{"data_offsets":)", offsets, R"(,"dtype":")", dtype, R"(","shape":)", shape,
                 "}");
}

std::string written(const NamedTensors& tensors) {
  const Scratch scratch;
  OutputFile file(scratch.path() / "file");
  write_safetensors(file, tensors);
  std::string content = scratch.read("file");
  EXPECT_EQ(file.bytes_written(), content.size());
  EXPECT_EQ(file.checksum_written(), checksum(content));
  return content;
}

NamedTensors mixed_tensors(Device device) {
  return {{"a", Tensor::from<uint8_t>({1, 2, 3}, {3}, device)},
          {"empty", Tensor::empty({0, 5}, DType::bf16, device)},
          {"matrix", Tensor::from<float>({1, -2, 3, 4, 5, 6.5}, {2, 3}, device)},
          {"scalar", Tensor::from<int64_t>({-7}, {}, device)}};
}

class Safetensors : public OnEachDevice {};
HEED_ON_EACH_DEVICE(Safetensors);

TEST_P(Safetensors, ReadsWhatItWrote) {
  const std::string content = written(mixed_tensors(device()));
  const NamedTensors read = read_safetensors(content, "file");
  ASSERT_EQ(read.size(), 4);
  EXPECT_EQ(read.at("a").to_vector<uint8_t>(), (std::vector<uint8_t>{1, 2, 3}));
  EXPECT_EQ(read.at("empty").shape(), (Shape{0, 5}));
  EXPECT_EQ(read.at("matrix").shape(), (Shape{2, 3}));
  EXPECT_EQ(read.at("matrix").to_vector<float>(), (std::vector<float>{1, -2, 3, 4, 5, 6.5}));
  EXPECT_EQ(read.at("scalar").to_vector<int64_t>(), std::vector<int64_t>{-7});
}

TEST(SafetensorsFile, HasTheDocumentedBytes) {
  const std::string header = "{" + entry("w", "U8", "[2]", "[0,2]") + "}";
  EXPECT_EQ(written({{"w", Tensor::from<uint8_t>({'x', 'x'}, {2})}}), file_of(header + "   ", 2));
  EXPECT_EQ(checksum("123456789"), 0xCBF43926);
}

TEST(SafetensorsFile, MayHaveMetadataAndAnyAlignment) {
  const std::string content =
      file_of(R"({"__metadata__":{"format":"pt"},)" + entry("a", "U8", "[1]", "[0,1]") + "," +
                  entry("b", "F16", "[2]", "[1,5]") + "}",
              5);
  EXPECT_EQ(read_safetensors(content, "file").at("b").dtype(), DType::f16);
}

TEST(SafetensorsFile, IsRefusedIfInconsistent) {
  const auto one = [](const char* dtype, const char* shape, const char* offsets) {
    return file_of("{" + entry("w", dtype, shape, offsets) + "}", 8);
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"short", "too few"},
      {std::string(16, '\xff'), "header claims"},
      {file_of("[1]", 0), "not hold a JSON object"},
      {file_of(R"({"w":)" + std::string(100'000, '[') + std::string(100'000, ']') + "}", 0), "nested"},
      {one("F64", "[1]", "[0,8]"), "F64"},
      {one("F32", "[-2]", "[0,8]"), "lacks a valid"},
      {one("F32", "[2.0]", "[0,8]"), "lacks a valid"},
      {one("F32", "[2]", "[18446744073709551608,0]"), "lacks a valid"},
      {one("F32", "[4294967296,4294967296]", "[0,0]"), "impossible shape"},
      {one("F32", "[1,1,1,1,1,1,1,1,2]", "[0,8]"), "9 axes"},
      {one("F32", "[3]", "[0,8]"), "takes 12"},
      {one("F32", "[3]", "[0,12]"), "truncated"},
      {one("F32", "[1]", "[4,8]"), "gap"},
      {one("F32", "[1]", "[0,4]"), "4 bytes follow"},
      {file_of("{" + entry("a", "F32", "[2]", "[0,8]") + "," + entry("b", "F32", "[1]", "[4,8]") + "}", 8),
       "overlap"},
  };
  for (const auto& refusal : cases) {
    EXPECT_TRUE(
        is_refused([&] { read_safetensors(refusal.first, "name.bin"); }, {"name.bin", refusal.second}));
  }
}

TEST(SafetensorsFile, NeverGivesAViewOutOfBounds) {
  const std::string whole = written(mixed_tensors(Device::cpu));
  for (size_t length = 0; length < whole.size(); ++length) {
    EXPECT_TRUE(is_refused([&] { read_safetensors(whole.substr(0, length), "file"); }, {"file"}));
  }
  std::mt19937 generator(3);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string content = whole;
    content[generator() % content.size()] =
        static_cast<char>(trial % 2 == 0 ? '0' + generator() % 10 : generator());
    try {
      for (const auto& [name, tensor] : read_safetensors(content, "file")) {
        const int64_t offset = static_cast<const char*>(tensor.raw()) - content.data();
        EXPECT_TRUE(offset >= 0 && offset + tensor.bytes() <= std::ssize(content));
      }
    } catch (const InputError&) {
      continue;
    }
  }
}

}  // namespace
}  // namespace heed::test
