<?xml version="1.0" encoding="UTF-8"?>
<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2">
  <model id="receptor">
    <notes>
      <body xmlns="http://www.w3.org/1999/xhtml">
        <p>An invented pathway. A ligand activates a receptor, which phosphorylates a kinase. The ligand is washed out after 20 minutes. receptor.csv holds its solution at k_on = 0.4, k_off = 0.1, k_cat = 1.5 and k_back = 0.3, by SciPy&apos;s Radau, plus normal noise of deviation 0.02.</p>
      </body>
    </notes>
    <listOfCompartments>
      <compartment id="cell" size="1" constant="true"/>
    </listOfCompartments>
    <listOfSpecies>
      <species id="resting" compartment="cell" initialConcentration="1" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="active" compartment="cell" initialConcentration="0" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="kinase" compartment="cell" initialConcentration="1" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
      <species id="kinase_p" compartment="cell" initialConcentration="0" hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"/>
    </listOfSpecies>
    <listOfParameters>
      <parameter id="k_on" value="1" constant="true"/>
      <parameter id="k_off" value="1" constant="true"/>
      <parameter id="k_cat" value="1" constant="true"/>
      <parameter id="k_back" value="1" constant="true"/>
      <parameter id="ligand" value="1" constant="false"/>
    </listOfParameters>
    <listOfReactions>
      <reaction id="binding" reversible="true">
        <listOfReactants>
          <speciesReference species="resting" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="active" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <apply>
                <minus/>
                <apply>
                  <times/>
                  <ci> k_on </ci>
                  <ci> ligand </ci>
                  <ci> resting </ci>
                </apply>
                <apply>
                  <times/>
                  <ci> k_off </ci>
                  <ci> active </ci>
                </apply>
              </apply>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
      <reaction id="phosphorylation" reversible="true">
        <listOfReactants>
          <speciesReference species="kinase" stoichiometry="1" constant="true"/>
        </listOfReactants>
        <listOfProducts>
          <speciesReference species="kinase_p" stoichiometry="1" constant="true"/>
        </listOfProducts>
        <listOfModifiers>
          <modifierSpeciesReference species="active"/>
        </listOfModifiers>
        <kineticLaw>
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <times/>
              <ci> cell </ci>
              <apply>
                <minus/>
                <apply>
                  <times/>
                  <ci> k_cat </ci>
                  <ci> active </ci>
                  <ci> kinase </ci>
                </apply>
                <apply>
                  <times/>
                  <ci> k_back </ci>
                  <ci> kinase_p </ci>
                </apply>
              </apply>
            </apply>
          </math>
        </kineticLaw>
      </reaction>
    </listOfReactions>
    <listOfEvents>
      <event id="washout" useValuesFromTriggerTime="true">
        <trigger initialValue="true" persistent="true">
          <math xmlns="http://www.w3.org/1998/Math/MathML">
            <apply>
              <geq/>
              <csymbol encoding="text" definitionURL="http://www.sbml.org/sbml/symbols/time"> time </csymbol>
              <cn type="integer"> 20 </cn>
            </apply>
          </math>
        </trigger>
        <listOfEventAssignments>
          <eventAssignment variable="ligand">
            <math xmlns="http://www.w3.org/1998/Math/MathML">
              <cn type="integer"> 0 </cn>
            </math>
          </eventAssignment>
        </listOfEventAssignments>
      </event>
    </listOfEvents>
  </model>
</sbml>
