//! The text form of a datatype, such as `vector(1024, 1, 2, f64)`.

use std::str::FromStr;

use crate::{Datatype, Distribution, Error, Order, Primitive};

/// Each constructor's name and parameters.
const CONSTRUCTORS: &[(&str, &str)] = &[
    ("contiguous", "count, type"),
    ("vector", "count, block length, stride, type"),
    ("hvector", "count, block length, stride in bytes, type"),
    ("indexed", "[block lengths], [displacements], type"),
    ("hindexed", "[block lengths], [displacements in bytes], type"),
    ("indexed_block", "block length, [displacements], type"),
    ("hindexed_block", "block length, [displacements in bytes], type"),
    ("struct", "[block lengths], [displacements in bytes], [types]"),
    ("subarray", "[sizes], [subsizes], [starts], c or fortran, type"),
    ("darray", "processes, rank, [sizes], [distributions], [grid], c or fortran, type"),
    ("resized", "lower bound, extent, type"),
    ("dup", "type"),
];

impl FromStr for Datatype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut parser = Parser { text, rest: text, open: Vec::new() };
        let datatype = parser.datatype()?;
        match parser.peek() {
            "" => Ok(datatype),
            _ => Err(parser.expected("nothing more")),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    /// The constructors whose closing bracket is still to come.
    open: Vec<(&'static str, &'static str)>,
}

impl<'a> Parser<'a> {
    /// The next word, number or punctuation mark; empty at the end.
    fn peek(&mut self) -> &'a str {
        self.rest = self.rest.trim_start();
        let in_word = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
        let word = self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len());
        &self.rest[..word.max(self.rest.chars().next().map_or(0, char::len_utf8))]
    }

    /// Takes the next token, if `read` makes sense of it.
    fn take<T>(&mut self, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let token = self.peek();
        read(token).inspect(|_| self.rest = &self.rest[token.len()..])
    }

    fn accept(&mut self, token: &str) -> bool {
        self.take(|next| next.eq_ignore_ascii_case(token).then_some(())).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<(), Error> {
        if self.accept(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    fn expected(&mut self, wanted: &str) -> Error {
        let mut problem = match self.peek() {
            "" => format!("expected {wanted}, but the text ends"),
            token => format!("expected {wanted}, but found `{token}`"),
        };
        if let Some((name, parameters)) = self.open.last() {
            problem += &format!("; the form is {name}({parameters})");
        }
        let column = self.text[..self.text.len() - self.rest.len()].chars().count() + 1;
        Error::Syntax { column, problem }
    }

    fn number(&mut self) -> Result<i64, Error> {
        self.take(|token| token.parse().ok()).ok_or_else(|| self.expected("a 64-bit integer"))
    }

    fn list<T>(&mut self, item: fn(&mut Self) -> Result<T, Error>) -> Result<Vec<T>, Error> {
        self.expect("[")?;
        let mut items = Vec::new();
        while !self.accept("]") {
            if !items.is_empty() && !self.accept(",") {
                return Err(self.expected("`,` or `]`"));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Passes `argument` on, after taking the comma that follows it.
    fn comma<T>(&mut self, argument: fn(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        let value = argument(self)?;
        self.expect(",").and(Ok(value))
    }

    fn scalar(&mut self) -> Result<i64, Error> {
        self.comma(Self::number)
    }

    fn numbers(&mut self) -> Result<Vec<i64>, Error> {
        self.comma(|parser| parser.list(Self::number))
    }

    fn order(&mut self) -> Result<Order, Error> {
        if self.accept("c") {
            Ok(Order::C)
        } else if self.accept("fortran") {
            Ok(Order::Fortran)
        } else {
            Err(self.expected("`c` or `fortran`"))
        }
    }

    fn distribution(&mut self) -> Result<Distribution, Error> {
        let with_len = if self.accept("none") {
            return Ok(Distribution::None);
        } else if self.accept("block") {
            Distribution::Block
        } else if self.accept("cyclic") {
            Distribution::Cyclic
        } else {
            return Err(self.expected("`none`, `block`, `block(N)`, `cyclic` or `cyclic(N)`"));
        };
        if !self.accept("(") {
            return Ok(with_len(None));
        }
        let len = self.number()?;
        self.expect(")").and(Ok(with_len(Some(len))))
    }

    fn datatype(&mut self) -> Result<Datatype, Error> {
        if let Some(&primitive) =
            Primitive::ALL.iter().find(|primitive| self.accept(primitive.name()))
        {
            return Ok(Datatype::of(primitive));
        }
        let Some(&constructor) = CONSTRUCTORS.iter().find(|(name, _)| self.accept(name)) else {
            let names: Vec<_> = CONSTRUCTORS.iter().map(|(name, _)| *name).collect();
            let wanted =
                format!("a primitive such as byte, i32 or f64, or one of {}", names.join(", "));
            return Err(self.expected(&wanted));
        };
        if self.open.len() == Datatype::MAX_NESTING {
            return Err(Error::TooDeep);
        }
        self.open.push(constructor);
        self.expect("(")?;
        let datatype = self.construct(constructor.0)?;
        self.expect(")")?;
        self.open.pop();
        Ok(datatype)
    }

    fn construct(&mut self, name: &str) -> Result<Datatype, Error> {
        match name {
            "contiguous" => Datatype::contiguous(self.scalar()?, &self.datatype()?),
            "vector" => {
                Datatype::vector(self.scalar()?, self.scalar()?, self.scalar()?, &self.datatype()?)
            }
            "hvector" => {
                Datatype::hvector(self.scalar()?, self.scalar()?, self.scalar()?, &self.datatype()?)
            }
            "indexed" => Datatype::indexed(&self.numbers()?, &self.numbers()?, &self.datatype()?),
            "hindexed" => Datatype::hindexed(&self.numbers()?, &self.numbers()?, &self.datatype()?),
            "indexed_block" => {
                Datatype::indexed_block(self.scalar()?, &self.numbers()?, &self.datatype()?)
            }
            "hindexed_block" => {
                Datatype::hindexed_block(self.scalar()?, &self.numbers()?, &self.datatype()?)
            }
            "struct" => {
                Datatype::structure(&self.numbers()?, &self.numbers()?, &self.list(Self::datatype)?)
            }
            "subarray" => Datatype::subarray(
                &self.numbers()?,
                &self.numbers()?,
                &self.numbers()?,
                self.comma(Self::order)?,
                &self.datatype()?,
            ),
            "darray" => Datatype::darray(
                self.scalar()?,
                self.scalar()?,
                &self.numbers()?,
                &self.comma(|parser| parser.list(Self::distribution))?,
                &self.numbers()?,
                self.comma(Self::order)?,
                &self.datatype()?,
            ),
            "resized" => Datatype::resized(self.scalar()?, self.scalar()?, &self.datatype()?),
            "dup" => self.datatype(),
            _ => unreachable!("{name} is listed as a constructor"),
        }
    }
}
