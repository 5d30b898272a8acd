#include "text/added_token_finder.h"

#include "text/unicode.h"

namespace headrace {

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  size_t node = 0;
  for (const char byte : spelling) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].token = &token;
}

AddedTokenFinder::Match AddedTokenFinder::longest_at(std::string_view text, size_t start, const Filter& accept) const {
  Match longest;
  const Node* node = &trie_.front();
  for (size_t at = start; at < text.size(); ++at) {
    const auto child = node->children.find(text[at]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token != nullptr && accept(*node->token, start)) longest = {node->token, at + 1};
  }
  return longest;
}

void AddedTokenFinder::split(std::string_view text, const Filter& accept, const Visitor& visit) const {
  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const auto [token, end] = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_at(text, at, accept) : Match{};
    if (token == nullptr) {
      ++at;
      continue;
    }
    const std::string_view before = text.substr(done, at - done);
    visit(token->strip_left ? trim_right(before) : before, token->id);
    at = done = token->strip_right ? text.size() - trim_left(text.substr(end)).size() : end;
  }
  visit(text.substr(done), std::nullopt);
}

}  // namespace headrace
