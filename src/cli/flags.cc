#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>

namespace headrace {
namespace {

size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::ranges::iota(row, 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at < row.size(); ++at) {
      const size_t replaced = diagonal + (letter == to[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({replaced, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

// A line for each unknown flag that is close to one of the command's.
std::string suggest_flags(const CLI::App& command) {
  std::vector<std::string> known;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  std::string lines;
  for (const std::string& word : command.remaining()) {
    const std::string typed = word.substr(0, word.find('='));
    const auto distance = [&](std::string_view flag) { return edit_distance(typed, flag); };
    const std::string closest = std::ranges::min(known, {}, distance);
    if (typed.starts_with('-') && 3 * distance(closest) <= typed.size()) {
      lines += fmt::format("\nFor {}, did you mean {}?", typed, closest);
    }
  }
  return lines;
}

}  // namespace

int parse_count(std::string_view flag, std::string_view text, int most) {
  static const Choices<double> kUnits{{"", 1}, {"k", 1e3}, {"K", 0x1p10}, {"m", 1e6}, {"M", 0x1p20}};
  double number = 0;
  const char* end = std::to_address(text.end());
  const auto unit = kUnits.find(std::string_view(std::from_chars(std::to_address(text.begin()), end, number).ptr, end));
  const double count = unit != kUnits.end() ? number * unit->second : 0;
  if (count >= 1 && count <= most && std::abs(count - std::round(count)) < 1e-6)
    return static_cast<int>(std::round(count));
  throw UsageError(
      fmt::format("{} must be a whole number from 1 to {}, such as 4096 or 32k, and is `{}`", flag, most, text));
}

template <typename T>
T Flags::parse_number(std::string_view flag, std::string_view text, T least, T most) {
  T number{};
  const char* end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, number);
  if (error == std::errc() && stop == end && number >= least && number <= most) return number;
  throw UsageError(fmt::format("{} must be a {}number from {} to {}, and is `{}`", flag,
                               std::is_integral_v<T> ? "whole " : "", least, most, text));
}

template int Flags::parse_number(std::string_view, std::string_view, int, int);
template uint16_t Flags::parse_number(std::string_view, std::string_view, uint16_t, uint16_t);
template uint64_t Flags::parse_number(std::string_view, std::string_view, uint64_t, uint64_t);
template double Flags::parse_number(std::string_view, std::string_view, double, double);

struct Flags::State {
  void add(CLI::Option* option, const std::string& help, std::function<void(const CLI::Option&)> action) {
    if (help.empty()) option->group("");
    actions.emplace_back([option, action = std::move(action)] {
      if (option->count() > 0) action(*option);
    });
  }

  std::shared_ptr<CLI::App> app;
  std::vector<std::function<void()>> actions;
  std::vector<std::unique_ptr<Flags>> commands;
};

Flags::Flags(const std::string& program, const std::string& description, const std::string& version)
    : state_(std::make_unique<State>(State{.app = std::make_shared<CLI::App>(description, program)})) {
  state_->app->set_version_flag("--version", version);
  state_->app->require_subcommand(0, 1);
  state_->app->get_formatter()->enable_default_flag_values(false);
}

Flags::Flags(std::unique_ptr<State> state) : state_(std::move(state)) {}

Flags::~Flags() = default;

Flags& Flags::command(const std::string& name, const std::string& description) {
  CLI::App* app = state_->app->add_subcommand(name, description);
  app->option_defaults()->take_last();  // So that a script's own flags can be overridden at the end.
  return *state_->commands.emplace_back(new Flags(std::make_unique<State>(State{.app = {state_->app, app}})));
}

void Flags::value(const std::string& name, const std::string& kind, const std::string& help, Setter set) {
  state_->add(state_->app->add_option(name, help)->type_name(kind), help,
              [set = std::move(set)](const CLI::Option& option) { set(option.results().back()); });
}

void Flags::values(const std::string& name, const std::string& kind, const std::string& help,
                   std::function<void(const std::vector<std::string>&)> set) {
  state_->add(state_->app->add_option(name, help)->type_name(kind)->expected(1, -1)->allow_extra_args()->take_all(),
              help, [set = std::move(set)](const CLI::Option& option) { set(option.results()); });
}

void Flags::counts(const std::string& name, std::vector<int>& target, const std::string& help) {
  state_->add(state_->app->add_option(name, help)->type_name("N,")->delimiter(',')->take_all(), help,
              [name, &target](const CLI::Option& option) {
                target.clear();
                for (const std::string& text : option.results()) target.push_back(parse_count(name, text));
              });
}

void Flags::toggle(const std::string& name, const std::string& help, std::function<void(bool)> set) {
  state_->add(state_->app->add_flag(fmt::format("{},!--no-{}", name, name.substr(2)), help), help,
              [set = std::move(set)](const CLI::Option& option) { set(option.as<bool>()); });
}

void Flags::toggle(const std::string& name, bool& target, const std::string& help) {
  toggle(name, help, [&target](bool on) { target = on; });
}

void Flags::share(const std::string& name, double& target, const std::string& help) {
  value(name, "F", help, [name, &target](const std::string& text) {
    target = parse_number(name, text, 0.0, 1.0);
    if (target == 0) throw UsageError(fmt::format("{} must be above 0", name));
  });
}

void Flags::then(std::function<void()> action) { state_->actions.push_back(std::move(action)); }

void Flags::require(const std::string& name) { state_->app->get_option(name)->required(); }

bool Flags::given(const std::string& name) const { return state_->app->count(name) > 0; }

bool Flags::chosen() const { return state_->app->parsed(); }

std::string Flags::help() const { return state_->app->help(); }

bool Flags::parse(std::vector<std::string> words) {
  try {
    std::ranges::reverse(words);  // CLI11 takes them last first.
    state_->app->parse(std::move(words));
    for (const std::unique_ptr<Flags>& command : state_->commands) {
      if (!command->chosen()) continue;
      for (const std::function<void()>& action : command->state_->actions) action();
    }
    return true;
  } catch (const CLI::Success& request) {
    state_->app->exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = state_->app->get_subcommands();
    throw UsageError(error.what() + suggest_flags(chosen.empty() ? *state_->app : *chosen.front()));
  }
}

}  // namespace headrace
