#include "checkpoint/hub/digest.h"

#include <fmt/format.h>

#include <boost/hash2/sha1.hpp>
#include <boost/hash2/sha2.hpp>
#include <fstream>
#include <string>

namespace headrace::hub {
namespace {

constexpr size_t kSha256Digits = 64;

template <typename Hash>
std::string digest(std::string_view prefix, const std::filesystem::path& path) {
  Hash hash;
  hash.update(prefix.data(), prefix.size());
  std::ifstream file(path, std::ios::binary);
  std::string block(size_t{1} << 20, '\0');
  while (file.read(block.data(), std::ssize(block)).gcount() > 0) hash.update(block.data(), file.gcount());
  return to_string(hash.result());
}

}  // namespace

bool has_hash(const std::filesystem::path& path, std::string_view hash) {
  if (hash.size() == kSha256Digits) return digest<boost::hash2::sha2_256>("", path) == hash;
  return digest<boost::hash2::sha1_160>(fmt::format("blob {}{}", file_size(path), '\0'), path) == hash;
}

}  // namespace headrace::hub
