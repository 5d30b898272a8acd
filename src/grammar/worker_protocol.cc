// Each of XGrammar's rules is a view of one automaton, and its own serialisation repeats all of that for every rule. So
// the views are taken out, and go before it as numbers.
#include "grammar/worker_protocol.h"

#include <compiled_grammar_impl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <grammar_impl.h>

#include <cstdint>
#include <sstream>
#include <utility>
#include <variant>
#include <vector>

namespace headrace {

std::string pack(const xgrammar::CompiledGrammar& compiled) {
  xgrammar::Grammar grammar = compiled.GetGrammar();
  std::string views;
  for (auto& view : grammar->per_rule_fsms) {
    const xgrammar::CompactFSMWithStartEnd& automaton = view.value().GetFsm();
    views += fmt::format("{} {} {} {} {} ", view->GetEdgeNum(), view->GetNodeNum(), automaton.GetStart(),
                         automaton.GetEnds().size(), fmt::join(automaton.GetEnds(), " "));
    view.reset();
  }
  grammar->optimized = false;
  return views + compiled.SerializeJSON();
}

std::optional<xgrammar::CompiledGrammar> unpack(const std::string& line, const xgrammar::TokenizerInfo& vocabulary) {
  const size_t json = line.find('{');
  auto result = xgrammar::CompiledGrammar::DeserializeJSON(line.substr(json), vocabulary);
  auto* compiled = std::get_if<xgrammar::CompiledGrammar>(&result);
  if (compiled == nullptr) return std::nullopt;

  xgrammar::Grammar grammar = compiled->GetGrammar();
  std::istringstream views(line.substr(0, json));
  for (auto& view : grammar->per_rule_fsms) {
    int edges = 0;
    int nodes = 0;
    int start = 0;
    int count = 0;
    views >> edges >> nodes >> start >> count;
    std::vector<int32_t> ends(count);
    for (int32_t& end : ends) views >> end;
    const xgrammar::CompactFSMWithStartEnd automaton(grammar->complete_fsm, start, std::move(ends));
    view.emplace(automaton, edges, nodes);
  }
  grammar->optimized = true;
  // The masks of counted repetitions are not serialised, and could not be worked out again without the views.
  xgrammar::PopulateRepeatInteriorBitsets(grammar, vocabulary, &(*compiled)->adaptive_token_mask_cache);
  return *compiled;
}

}  // namespace headrace
