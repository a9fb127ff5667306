// What NumPy itself writes and reads is tested through the command, in tests/command.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <sstream>

#include "npy/element.h"
#include "npy/header.h"
#include "npy/read.h"
#include "pullback/error.h"

namespace pullback::npy {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kDTypes = static_cast<int>(DType::HiFloat8) + 1;

std::string file_with(const std::string& dict, size_t data_bytes) {
  return std::string(kMagic) + '\1' + '\0' + static_cast<char>(dict.size()) + static_cast<char>(dict.size() >> 8) +
         dict + std::string(data_bytes, '\1');
}

std::string file_with(const std::string& descr, const std::string& shape, size_t data_bytes) {
  return file_with("{'descr': " + descr + ", 'fortran_order': False, 'shape': " + shape + "}\n", data_bytes);
}

// Like a pipe, it cannot tell its size.
class Pipe : public std::streambuf {
 public:
  explicit Pipe(std::string& bytes) { setg(bytes.data(), bytes.data(), bytes.data() + bytes.size()); }
};

Array read_bytes(std::string bytes, bool from_pipe = false, const Contents& stated = {}) {
  Pipe pipe(bytes);
  std::stringbuf file(bytes);
  std::istream stream(from_pipe ? static_cast<std::streambuf*>(&pipe) : &file);
  return read(stream, stated);
}

TEST(Npy, ReadsHeadersAsOtherWritersSpellThem) {
  for (const char* dict : {"{'descr': '<i2', 'fortran_order': False, 'shape': (2L, 3L), }",
                           R"({"shape":(2,3,),"descr":"=i2","fortran_order":False})",
                           " { 'fortran_order' : True ,\t'descr' : 'int16' , 'shape' : ( 2 , 3 ) }  \r\n"}) {
    const Array array = read_bytes(file_with(dict, 12));
    EXPECT_EQ(array.dtype, DType::Int16) << dict;
    EXPECT_EQ(array.shape, (Shape{2, 3})) << dict;
    EXPECT_EQ(load(array.dtype, array.at(5)), 257) << dict;
  }
}

TEST(Npy, NamesWhatIsWrongWithAFile) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "it is empty"},
      {"1.0,2.0\n", "it is not a .npy file"},
      {"PK\3\4 and so on", "it is a zip archive"},
      {std::string(kMagic) + "\4" + '\0', "it has version 4.0"},
      {std::string(kMagic) + "\2" + '\0' + "\xff\xff\xff\xff", "its header claims 4294967295 bytes"},
      {file_with("'<f4'", "(2, 3)", 23), "it has 23 bytes of data but float32 [2, 3] takes 24, so it is truncated"},
      {file_with("'<f4'", "(2, 3)", 25), "it has 25 bytes of data but float32 [2, 3] takes 24"},
      {file_with("'<f4'", "(1099511627776,)", 4), "it has 4 bytes of data but float32 [1099511627776] takes"},
      {file_with("'<f4'", "(4294967296, 4294967296)", 0), "more than the 2^48 bytes"},
      {file_with("'<f4'", "(99999999999999999999,)", 0), "where a length from 0 to 2^63 - 1 should come"},
      {file_with("'<f4'", "(-1,)", 4), "it has \"-1,)}?\" where a length"},
      {file_with("'<f4'", "(2 3)", 24), "where ',' or ')' should come"},
      {file_with("'|O'", "(1,)", 8), "pickled Python objects"},
      {file_with("'<U3'", "(1,)", 12), "it has dtype '<U3'"},
      {file_with("'\x1b[2J'", "(1,)", 12), "it has dtype '?[2J'"},
      {file_with("[('a', '<f4')]", "(1,)", 4), "records with named fields"},
      {file_with("'|V1'", "(1,)", 1), "bytes of no stated type"},
      {file_with("{'descr': '<f4', 'shape': ()}", 4), "its header has no 'fortran_order'"},
      {file_with("{'shape': (), 'shape': ()}", 4), "unknown or repeated key 'shape'"},
  };
  for (const auto& it : cases) {
    EXPECT_THAT([&] { read_bytes(it.first); }, ThrowsMessage<InvalidArgument>(HasSubstr(it.second)));
  }
}

TEST(Npy, RefusesAFileOfAnyOtherLength) {
  const std::string whole = format_preamble(DType::Float16, {3, 2}) + std::string(12, 'x');
  for (const bool from_pipe : {false, true}) {
    EXPECT_EQ(read_bytes(whole, from_pipe).size(), 6);
    EXPECT_THROW(read_bytes(whole + 'x', from_pipe), InvalidArgument);
    for (size_t length = 1; length < whole.size(); ++length) {
      EXPECT_THAT([&] { read_bytes(whole.substr(0, length), from_pipe); },
                  ThrowsMessage<InvalidArgument>(HasSubstr("truncated")));
    }
  }
}

TEST(Npy, ReadsRawDataShorterThanTheMagic) {
  for (const bool from_pipe : {false, true}) {
    EXPECT_EQ(load(DType::UInt8, read_bytes("\5\7", from_pipe, {DType::UInt8, Shape{2}}).at(1)), 7);
    EXPECT_THROW(read_bytes("\5\7\7", from_pipe, {DType::UInt8, Shape{2}}), InvalidArgument);
  }
}

TEST(Npy, GathersAnyView) {
  std::vector<int32_t> storage(4096);
  std::iota(storage.begin(), storage.end(), -2048);
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    Tensor view(storage.data() + 2048, Shape(random() % 5));
    for (int64_t& length : view.shape) {
      length = static_cast<int64_t>(random() % 4);
      view.strides.push_back(static_cast<int64_t>(random() % 10) - 3);
    }
    const Array array = gather(view);
    for (int64_t i = 0; i < array.size(); ++i) {
      int64_t offset = 0;
      for (int64_t rest = i, axis = std::ssize(view.shape); axis-- > 0; rest /= view.shape[axis]) {
        offset += rest % view.shape[axis] * view.strides[axis];
      }
      ASSERT_EQ(load(DType::Int32, array.at(i)), offset);
    }
  }
}

TEST(Npy, ElementsSurviveATripThroughText) {
  std::mt19937_64 random(2);
  for (int round = 0; round < 20000; ++round) {
    const auto dtype = static_cast<DType>(round % kDTypes);
    const std::array<uint64_t, 2> bits = {dtype == DType::Bool ? random() % 2 : random(), random()};
    const std::string text = format_element(dtype, reinterpret_cast<const std::byte*>(bits.data()));
    std::array<std::byte, 16> back;
    ASSERT_TRUE(parse_element(dtype, text, back.data())) << text;
    if (text.find("nan") != std::string::npos) continue;
    ASSERT_EQ(std::memcmp(back.data(), bits.data(), size_of(dtype)), 0) << name_of(dtype) << " " << text;
  }
  std::array<std::byte, 16> element;
  for (const char* text : {"", "128", "1.5", "1 ", "+-1", "0x"}) {
    EXPECT_FALSE(parse_element(DType::Int8, text, element.data())) << text;
  }
}

std::string random_file(std::mt19937_64& random) {
  const auto dtype = static_cast<DType>(random() % kDTypes);
  Shape shape(random() % 5);
  for (int64_t& length : shape) length = static_cast<int64_t>(random() % 4);
  std::string file = format_preamble(dtype, shape);
  if (random() % 2 == 0) file.replace(file.find("False"), 5, "True ");
  if (random() % 2 == 0) file[file.find_first_of("<|", 10)] = '>';
  if (random() % 4 == 0) file.insert(10, 2, '\0')[6] = static_cast<char>(2 + random() % 2);
  for (int64_t i = dense_bytes(dtype, shape); i > 0; --i) file += static_cast<char>(random());
  return file;
}

void damage(std::string& file, std::mt19937_64& random) {
  constexpr std::array kTokens = {
      "0",       "0, ", "1, ", "9223372036854775807, ", "4294967296, ", "-", "(", ")", ",", "'", "}", "L", "True",
      "'shape'", "V",   "c16"};
  const size_t at = random() % std::max<size_t>(std::min<size_t>(file.size(), 80), 1);
  const std::string token = kTokens[random() % kTokens.size()];
  // Most damage keeps the header's length, or the reader would get no further than that.
  const auto insert = [&](size_t where) {
    const size_t padding = file.find(std::string(token.size(), ' ') + '\n', where);
    if (padding != std::string::npos) file.erase(padding, token.size());
    file.insert(where, token);
  };
  switch (random() % 6) {
    case 0: file.replace(at, 1, 1, static_cast<char>(random())); break;
    case 1: file.erase(at, random() % 4); break;
    case 2: file.resize(random() % (file.size() + 8)); break;
    case 3: file.replace(at, token.size(), token); break;
    case 4: insert(at); break;
    default: insert(file.find('(') + 1);
  }
}

// PULLBACK_FUZZ_ROUNDS makes a longer run, for a build with sanitizers.
TEST(Npy, ADamagedFileIsReadOrRefused) {
  const char* asked = std::getenv("PULLBACK_FUZZ_ROUNDS");
  const int64_t rounds = asked != nullptr ? std::stoll(asked) : 20000;
  std::mt19937_64 random(3);
  int64_t accepted = 0;
  for (int64_t round = 0; round < rounds; ++round) {
    std::string file = random_file(random);
    for (uint64_t times = random() % 4; times > 0; --times) damage(file, random);
    Contents stated;
    if (random() % 4 == 0) stated.dtype = static_cast<DType>(random() % kDTypes);
    if (random() % 8 == 0) stated.shape = Shape{static_cast<int64_t>(random() % 9)};
    try {
      const Array array = read_bytes(file, random() % 4 == 0, stated);
      ASSERT_EQ(array.memory.size(), dense_bytes(array.dtype, array.shape));
      ASSERT_LE(array.size(), file.size());
      ++accepted;
    } catch (const Error& error) {
      const std::string_view message = error.what();
      ASSERT_TRUE(std::ranges::all_of(message, [](char letter) { return letter >= ' ' && letter <= '~'; })) << message;
    }
  }
  EXPECT_GT(accepted, rounds / 8);
  EXPECT_LT(accepted, rounds / 2);
}

}  // namespace
}  // namespace pullback::npy
